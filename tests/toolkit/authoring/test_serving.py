"""Who serves a call, once packs are loaded. Each pack here adds a number of its own, to show that it ran."""

import dataclasses
import io
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.backends import ConfigError
from flag_gems.dispatch.cpp import extension
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls, tuning
from flag_gems.runtime.engine import Engine, current_engine, using_engine
from flag_gems.runtime.packs import discovery, precompiled
from flag_gems.runtime.packs.discovery import priority_path, read_priority
from flag_gems.runtime.program import KernelFailure
from flag_gems.runtime.tuning_table import Entry, write_table
from tests.cpp.profiling import our_python_calls
from tests.harness import DEVICE, Witness, running_as

SAMPLES = Path(__file__).parents[2] / "samples"
SILU = "x / (1 + tl.exp(-x))"


def marked(bench, name, mark, **edits):
    return bench.new(name, "pointwise", "--aten", "silu", kernels=(SILU, f"{SILU} + {mark}"), **edits)


def mark_of_silu(dtype=torch.float32):
    x = torch.zeros(3, dtype=dtype, device=DEVICE)
    with flag_gems.use_gems(include=["silu"], strict=True):
        return F.silu(x)[0].item()


def reported():
    flag_gems.report(text := io.StringIO())
    return " ".join(text.getvalue().split())


def test_the_path_wins_in_its_order_then_the_priority_list_then_the_built_in_op(bench):
    assert mark_of_silu() == 0
    a, b, first, second = (marked(bench, name, n) for n, name in enumerate(["a", "b", "first", "second"], 1))
    bench.pretend_installed(first, second)
    bench.load()
    assert mark_of_silu() == 3
    bench.run("pack", "priority", "second, first")
    bench.load()
    assert mark_of_silu() == 4
    bench.load(b.parent, a.parent)
    assert mark_of_silu() == 2
    (entry,) = bench.json("ops", "second", fresh=False)["ops"]
    assert (entry["name"], entry["providers"]) == ("silu", ["b", "a", "second", "first", "flag_gems"])
    listed = bench.json("pack", "list", fresh=False)["packs"]
    assert [(x["name"], x["version"]) for x in listed] == [
        ("b", None),
        ("a", None),
        ("second", "1.0"),
        ("first", "1.0"),
    ]


def test_a_pack_that_declines_passes_the_call_down_and_the_report_says_so(bench):
    picky = marked(bench, "picky", 1, planner=("(FLOATS, x)", "(FLOATS[:1], x)"))
    narrow = marked(bench, "narrow", 2)
    bench.edit(narrow / "flaggems-pack.yaml", "ops:", "dtypes: [float16, float32]\nops:")
    bench.load(picky.parent, narrow.parent)
    assert [mark_of_silu(dtype) for dtype in (torch.float16, torch.float32, torch.bfloat16)] == [1, 2, 0]
    for text in ("flag_gems, narrow, picky", "not picky: no kernel for float32", "built without bfloat16"):
        assert text in reported()


@pytest.mark.parametrize("layer", ["python", "cpp"])
def test_an_override_serves_every_form_with_the_arguments_that_it_declared(
    bench, layer, request, monkeypatch
):
    request.getfixturevalue("built") if layer == "cpp" else monkeypatch.setenv(extension.VARIABLE, "0")
    edits = ("x + alpha * other", "x + alpha * other + 100")
    bench.load(bench.new("plus", "pointwise", "--aten", "add.Tensor", kernels=edits).parent)
    x, y, out = (torch.full((4,), value, device=DEVICE) for value in (1.0, 2.0, 0.0))
    with flag_gems.use_gems(include=["add"], strict=True):
        results = [x + y, x.add(y, alpha=3), x.add(y, alpha=4), torch.add(x, y, out=out), x + 2, x.add_(y)]
    assert [result[0].item() for result in results] == [103, 107, 109, 103, 3, 103]


def test_a_number_that_a_pack_takes_as_a_constant_never_reaches_it_as_a_spec(bench):
    package = bench.new("plus", "pointwise", "--aten", "add.Tensor", kernels=("* other", "* other + 100"))
    bench.edit(package / "__init__.py", 'runtime_scalars=["alpha"],', "")
    bench.edit(package / "planner.py", "ctx.scalar(alpha)", "float(alpha)")
    bench.load(package.parent)
    x = torch.ones(4, device=DEVICE)
    with flag_gems.use_gems(include=["add"], strict=True):
        assert [x.add(x, alpha=alpha)[0].item() for alpha in (1, 3)] == [102, 4]


def test_a_pack_can_bring_an_aten_op_that_is_not_built_in_and_cpp_replays_it(bench, built):
    assert not any("special_i1e" in op.aten for op in OPS.values())
    package = bench.new(
        "bessel", "pointwise", "--aten", "special_i1e", kernels=("result = x", "result = x + 5")
    )
    bench.edit(package / "planner.py", "require(False", "require(True")
    bench.load(package.parent)
    x = torch.zeros(4, device=DEVICE)
    with flag_gems.use_gems(include=["bessel"], strict=True):
        torch.special.i1e(x)
        with our_python_calls() as names:
            result = torch.special.i1e(x)
        assert isinstance(calls.prepare(OPS["bessel"], (x,))[0], extension.native().Program)
    assert result[0].item() == 5 and "prepare" not in names


def test_packs_that_declare_one_new_op_share_it(bench):
    packs = [
        bench.new("mine", "pointwise", "--pack", name, kernels=("x * x + y", f"x * 0 + {n}"))
        for n, name in enumerate("ab", 1)
    ]
    bench.load(packs[1].parent, packs[0].parent)
    mine, x = sys.modules["flaggems_a"].mine, torch.ones(2, device=DEVICE)
    assert mine(x, x)[0].item() == 2 and flag_gems.stats()["mine"].triton == 1
    mine(x.requires_grad_(), 3 * x).sum().backward()
    assert x.grad.tolist() == [5, 5] and flag_gems.stats()["mine"].reasons == {"a gradient is needed": 1}


BREAKAGES = {
    "too new": ("flaggems-pack.yaml", "format: 1", "format: 2\nnovelty: 1", "format: is 2"),
    "for a later flag_gems": ("flaggems-pack.yaml", ">=0.", ">=9.", "needs flag_gems >=9."),
    "a bad manifest": ("flaggems-pack.yaml", "ops:", "opz:", "opz: unknown key"),
    "an op short": ("flaggems-pack.yaml", "- broken", "- broken\n- absent", "lists absent"),
    "an import that fails": ("planner.py", "from dataclasses", "from nowhere", "No module named 'nowhere'"),
    "a syntax error": ("kernels.py", "def ", "def def ", "SyntaxError"),
    "an exit": ("cases.py", "def cases", "raise SystemExit\ndef cases", "SystemExit"),
    "a planner that crashes": ("planner.py", "numel=out.numel", "numel=out.size", "AttributeError"),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_pack_is_skipped_with_one_warning_that_names_it(bench, breakage, caplog):
    file, old, new, cause = BREAKAGES[breakage]
    broken, sound = marked(bench, "broken", 1), marked(bench, "sound", 2)
    bench.edit(broken / file, old, new)
    bench.load(broken.parent, sound.parent)
    assert (mark_of_silu(), mark_of_silu(torch.float16)) == (2, 2)
    (warning,) = [message for message in caplog.messages if "pack" in message]
    assert "broken" in warning and cause in warning


def test_a_pack_whose_kernel_does_not_compile_passes_the_call_down(bench, caplog):
    class Refusing(Witness):
        def program(self, plan, device):
            if plan.provider == "broken":
                raise KernelFailure("it does not fit")
            return super().program(plan, device)

    bench.load(marked(bench, "broken", 1).parent, marked(bench, "sound", 2).parent)
    executor = current_engine().executor
    with using_engine(Engine(Refusing(executor, executor.target(torch.device(DEVICE, 0))), DEVICE)):
        assert (mark_of_silu(), mark_of_silu(torch.float16)) == (2, 2)
    assert sum("the pack broken" in message and "does not fit" in message for message in caplog.messages) == 1


def test_a_pack_on_the_path_hides_its_installed_namesake(bench):
    installed = marked(bench, "mine", 1)
    newer = Path(shutil.copytree(installed.parent, "newer")) / installed.name
    bench.edit(newer / "kernels.py", ")) + 1", ")) + 2")
    bench.pretend_installed(installed)
    bench.load(newer.parent)
    assert mark_of_silu() == 2 and "hides it" in discovery.found_packs()[1].problem


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("a,a", "named twice"),
        ("a,,b", "'' cannot"),
        ("", "'' cannot"),
        ("a,flag_gems", "come last"),
        ("aa", "no pack 'aa'"),
    ],
)
def test_an_invalid_priority_list_is_refused_and_the_old_one_stays(bench, names, cause):
    bench.pretend_installed(marked(bench, "a", 1), marked(bench, "b", 2))
    bench.run("pack", "priority", "b,a")
    bench.run("pack", "priority", names, code=2)
    assert cause in bench.err and bench.json("pack", "priority")["priority"] == ["b", "a"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format: 1\npriority: [a, a]", "named twice"),
        ("format: 2", "format: is 2"),
        ("[", "line 1"),
        ("", "format"),
    ],
)
def test_an_invalid_priority_file_is_an_error_and_is_not_rewritten_unasked(bench, text, cause):
    bench.pretend_installed(marked(bench, "a", 1))
    priority_path().parent.mkdir()
    priority_path().write_text(text)
    with pytest.raises(ConfigError, match=cause):
        bench.load()
    bench.run("pack", "priority", code=2)
    assert cause in bench.err and priority_path().read_text() == text
    bench.run("pack", "priority", "a")
    assert "replacing a list that was not valid" in bench.err and read_priority() == ("a",)


def test_priority_version_1_is_read_and_a_removed_pack_is_only_a_warning(bench, monkeypatch, caplog):
    monkeypatch.setenv("FLAGGEMS_PACK_PRIORITY_FILE", str(SAMPLES / "pack-priority-v1.yaml"))
    bench.pretend_installed(marked(bench, "a", 1), marked(bench, "second", 2))
    bench.load()
    assert read_priority() == ("second", "first") and mark_of_silu() == 2
    assert "no installed pack first" in caplog.text


def test_a_pack_of_version_1_serves(bench):
    bench.load(SAMPLES / "pack-v1")
    (pack,) = discovery.usable_packs()
    assert (pack.name, pack.vendor, pack.dtypes) == ("sample", "Made-up Chips", ("float32", "bfloat16"))
    assert sys.modules["sample_pack"].doubled(torch.ones(2, device=DEVICE)).tolist() == [2, 2]
    assert flag_gems.stats()["doubled"].triton == 1
    assert precompiled.targets(pack) == ["sm_90 with Triton 3.6.0"]
    assert Path(precompiled.find("00ff")["kernel.cubin"]).read_text() == "made up\n"
    assert precompiled.find("00fe") is None


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("00ff/kernel.cubin", "up", "u"),
        ("index.json", '"format": 1', '"format": 2'),
        ("index.json", "files", "f"),
    ],
)
def test_damaged_or_too_new_kernels_are_not_used(bench, file, old, new, caplog):
    shutil.copytree(SAMPLES / "pack-v1", "copy")
    bench.edit(Path("copy/sample_pack/precompiled", file), old, new)
    bench.load("copy")
    assert precompiled.find("00ff") is None and "the pack sample" in caplog.text


def test_a_packs_tuning_table_picks_its_tile(bench):
    package, chip = marked(bench, "mine", 1), "Chip of a pack"
    table = dataclasses.replace(tuning.empty_table(chip), flag_gems="0.0.1")
    table.ops["silu"] = {"mine: 4-byte": Entry({"block": 4096}, 1.0, 2.0)}
    (package / "tables").mkdir()
    write_table(table, package / "tables" / tuning.table_name(chip))
    bench.load(package.parent)
    x = torch.zeros(3, device=DEVICE)
    with running_as(ops=["silu"], limits={"device_name": chip}) as ran:
        F.silu(x)
    assert ran.launches[0].arguments["BLOCK"] == 4096
