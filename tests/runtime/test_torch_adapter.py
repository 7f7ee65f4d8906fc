"""Private names of torch stay in the adapter, and a missing one turns its feature off."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flag_gems
from flag_gems.runtime import torch_adapter
from flag_gems.runtime.torch_adapter import BETWEEN_STEPS, FUSION, KERNELS, OVERRIDES, TENSOR_GUARDS

PACKAGE = Path(flag_gems.__file__).parent
ADAPTERS = ("runtime/torch_adapter.py", "fusion/dynamo.py")
ATTRIBUTES_OF_TORCHS_OBJECTS = {"_schema", "_schemas", "_op_dk", "_dispatch_cache", "_version", "_is_view"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Operators such as `torch._foreach_add_` are ATen's, and do not count."""
    nodes, of_torch, paths = list(ast.walk(ast.parse(source))), {"torch"}, []
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "torch":
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
            of_torch |= {alias.asname or alias.name for alias in node.names}
        elif isinstance(node, ast.Import):
            aliases = [alias for alias in node.names if alias.name.partition(".")[0] == "torch"]
            paths += [alias.name for alias in aliases]
            of_torch |= {alias.asname for alias in aliases}
    for node in nodes:
        match node:
            case ast.Attribute():
                path = ast.unparse(node)
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]):
                path = f"{ast.unparse(owner)}.{name}"
            case _:
                continue
        owner, _, name = path.rpartition(".")
        is_torchs = path.partition(".")[0] in of_torch and "(" not in path
        is_operator = path.startswith("torch.ops.") or (owner == "torch" and hasattr(torch.ops.aten, name))
        if name in ATTRIBUTES_OF_TORCHS_OBJECTS or (is_torchs and not is_operator):
            paths.append(path)
    return {path for path in paths if any(map(is_private, path.split(".")))}


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.DispatchKey",
        "from torch.utils._pytree import tree_map",
        "import torch._dynamo",
        "from torch.autograd import forward_ad\nforward_ad._current_level",
        "getattr(torch.compiler, '_is_exporting_flag', None)",
        "overload._schema",
    ],
)
def test_each_spelling_of_a_private_name_is_found(source):
    assert private_names(source)


def test_only_the_adapters_use_private_names():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    outside = {name: path for name, path in files.items() if name not in ADAPTERS}
    found = {name: private_names(path.read_text("utf-8")) for name, path in outside.items()}
    assert {name: paths for name, paths in found.items() if paths} == {}, "bind them in torch_adapter.py"


def test_this_torch_has_every_name():
    assert torch_adapter.unavailable == {}


# Each name is hidden from flag_gems alone, in a process of its own: torch needs its own names.
WITHOUT_EACH = """
import json, os, pkgutil, sys, traceback, warnings, torch, triton

def train_without(hidden):
    resolve = pkgutil.resolve_name
    pkgutil.resolve_name = lambda path: resolve(f"{path}_is_gone" if path == hidden else path)
    import flag_gems

    x = torch.ones(2, 4, device=flag_gems.device, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            with flag_gems.use_gems(include=["mm", "rms_norm", "rope"]):
                enabled = flag_gems.all_registered_ops()
                (x @ flag_gems.silu_and_mul(x, x).T).sum().backward()
                torch.optim.SGD([x], lr=0.0).step()
    said = [str(each.message) for each in caught if "flag_gems" in str(each.message)]
    ran = [name for name in ("mm", "gated") if flag_gems.stats()[name].triton]
    print(json.dumps([said, ran, "rope" in enabled, x.grad[0, 0].item()]), flush=True)

import torch._dynamo  # The optimizer would import it in each process.
for hidden in sys.argv[1:]:
    if not os.fork():
        try:
            train_without(hidden)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""
STILL_RUNS = {KERNELS: [], OVERRIDES: ["gated"]}
ONE_OF_EACH = {feature: path for path, feature in torch_adapter.needed_by.items()}


@pytest.mark.parametrize(
    "paths",
    [
        pytest.param(
            [ONE_OF_EACH[x] for x in (KERNELS, OVERRIDES, FUSION, BETWEEN_STEPS, TENSOR_GUARDS)], id="some"
        ),
        pytest.param(list(torch_adapter.needed_by), id="all", marks=pytest.mark.slow),
    ],
)
def test_a_missing_name_turns_its_feature_off_with_one_warning(paths):
    finished = subprocess.run([sys.executable, "-c", WITHOUT_EACH, *paths], capture_output=True, text=True)
    assert len(finished.stdout.splitlines()) == len(paths), finished.stderr
    x = torch.ones(2, 4, dtype=torch.float64, requires_grad=True)
    (x @ (torch.nn.functional.silu(x) * x).T).sum().backward()
    for path, line in zip(paths, finished.stdout.splitlines(), strict=True):
        (warning,), ran, fuses, gradient = json.loads(line)
        feature = torch_adapter.needed_by[path]
        assert f"turns off {feature}: " in warning and warning.endswith(path.replace(":", "."))
        assert (ran, fuses) == (STILL_RUNS.get(feature, ["mm", "gated"]), feature not in (KERNELS, FUSION)), (
            path
        )
        assert gradient == pytest.approx(3 * x.grad[0, 0].item(), rel=1e-5)
