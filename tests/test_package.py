"""The package as users get it: what importing does, and installs from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
import torch

import flag_gems

ROOT = Path(__file__).parents[1]


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_importing_loads_nothing_else_and_opens_no_file():
    finished = python("""
import sys, typing, importlib
before, opened = set(sys.modules), []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
import flag_gems
assert {name for name in set(sys.modules) - before if "editable" not in name} == {"flag_gems"}
assert all("__init__" in path or path.isdigit() for path in opened), opened
""")
    assert finished.returncode == 0, finished.stderr


def test_enabling_loads_no_workload_and_no_device_code_until_it_is_used():
    finished = python("""
import sys, torch, flag_gems
def loaded(ending):
    return {x for x in sys.modules if x.startswith(("flag_gems.ops", "flag_gems.t")) and x.endswith(ending)}
flag_gems.enable(policy="triton")
assert loaded("kernels") == {"flag_gems.ops.pointwise.kernels"}, loaded("kernels")  # It declares ops.
assert not {"torch._dynamo", "jinja2", "safetensors", "build"} & sys.modules.keys()
torch.ones(2, 3, device=flag_gems.device).softmax(1)
assert "flag_gems.ops.softmaxes.kernels" in loaded("kernels")
assert not loaded("workloads")
""")
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("missing", ["torch", "triton"])
def test_a_missing_stack_says_what_to_run(missing):
    finished = python(f"import sys; sys.modules['{missing}'] = None; import flag_gems; flag_gems.enable()")
    message = finished.stderr.splitlines()[-1]
    assert message.startswith("ImportError") and missing in message and "flaggems-setup" in message


def test_installing_never_pulls_in_torch_or_triton():
    assert not [name for name in metadata.requires("flag_gems") if name.startswith(("torch", "triton"))]


def test_there_is_one_backends_file():
    assert (ROOT / "backends.yaml").samefile(ROOT / "src/flag_gems/backends.yaml")


def test_assert_close_scales_with_the_dtype_and_the_sum():
    exact = torch.ones(3, dtype=torch.float64)
    flag_gems.testing.assert_close(torch.full((3,), 1.01).bfloat16(), exact, torch.bfloat16)
    flag_gems.testing.assert_close(torch.full((3,), 1.001), exact, torch.float32, reduce_dim=64)
    for result in (torch.full((3,), 1.001), torch.ones(3).half()):
        with pytest.raises(AssertionError):
            flag_gems.testing.assert_close(result, exact, torch.float32)


def test_assert_equal_is_exact():
    nan = torch.tensor([1.0, torch.nan])
    flag_gems.testing.assert_equal(nan, nan, equal_nan=True)
    for a, b in ((nan, nan), (torch.ones(1), torch.ones(1) + 2e-7)):
        with pytest.raises(AssertionError):
            flag_gems.testing.assert_equal(a, b)


def assert_trains(interpreter, folder, *options):
    script = shutil.copy(ROOT / "examples/train_llama.py", folder)
    command = [interpreter, script, "--steps", "3", "--length", "32", *options]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert finished.returncode == 0, finished.stderr
    rows = {row[0]: row[1:] for row in map(str.split, finished.stdout.splitlines()) if row}
    assert rows["attention"] == rows["rope_backward"] == ["6", "0"]
    assert float(rows["3"][1]) < float(rows["1"][1])


@pytest.mark.slow
def test_the_demo_trains_in_bf16(tmp_path):
    assert_trains(sys.executable, tmp_path, "--dtype", "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_demo(source, tmp_path):
    run = lambda *command: subprocess.run(command, check=True, cwd=tmp_path)  # noqa: E731
    uv, venv = (sys.executable, "-m", "uv"), tmp_path / "venv"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(*uv, "build", "--quiet", "--out-dir", "dist", "clone")
        (package,) = (tmp_path / "dist").glob("*.whl")
        shutil.rmtree(tmp_path / "clone")
    run(*uv, "venv", "--quiet", "--python", sys.executable, venv)
    run(*uv, "pip", "install", "--quiet", "--python", venv, package)
    # Borrows this environment's torch, Triton and transformers. A folder named in a .pth file does not
    # have its own .pth files read, so the editable flag_gems stays out.
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "stack.pth").write_text(sysconfig.get_path("purelib") + os.linesep)
    run(venv / "bin/python", "-c", f"import flag_gems; assert flag_gems.__file__.startswith({str(venv)!r})")
    assert list(site.glob("flag_gems/runtime/tables/nvidia-h100-*.json"))
    assert_trains(venv / "bin/python", tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_docs_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_a_tool_without_its_extra_says_how_to_get_it(tmp_path):
    command = ["new-op", "mine", "--kind", "pointwise", "--folder", str(tmp_path / "mine")]
    finished = python(f"""
import sys
sys.modules["jinja2"] = None
from flag_gems.cli.main import main
sys.exit(main({command}))
""")
    assert finished.returncode == 1 and "needs jinja2" in finished.stderr and ".[tools]" in finished.stderr


def test_the_list_of_ops_in_the_docs_is_current():
    from tools.op_table import PAGE, page

    assert PAGE.read_text(encoding="utf-8") == page(), "run python tools/op_table.py"
