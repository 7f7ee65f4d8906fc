import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import flag_gems.authoring
from flag_gems.runtime.packs import loading
from flag_gems.runtime.packs.discovery import read_manifest
from flag_gems.toolkit.scaffold.project import FORMULAS

OVERLOADS = [(kind, overload) for kind, known in FORMULAS.items() for overload in known]


@pytest.mark.parametrize("kind", FORMULAS)
def test_a_project_verifies_as_generated_and_uses_only_the_public_api(bench, kind):
    bench.new("mine", kind)
    (report,) = bench.json("verify", "mine", "--dtype", "bfloat16")["ops"]
    assert report["dtypes"]["bfloat16"]["calls"] >= 18 and not report["skipped"]
    for source in Path("mine").rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("flag_gems"):
                assert node.module == "flag_gems.authoring"
                assert {alias.name for alias in node.names} <= set(flag_gems.authoring.__all__)


@pytest.mark.parametrize(("kind", "overload"), OVERLOADS)
def test_each_override_that_comes_written_is_right(bench, kind, overload):
    bench.new("mine", kind, "--aten", overload)
    assert bench.json("verify", "mine", "--dtype", "float32")["ops"][0]["dtypes"]["float32"]["calls"] >= 18


@pytest.mark.parametrize(
    ("kind", "overload"),
    [("pointwise", "lerp.Scalar"), ("pointwise", "aten::digamma"), ("reduction", "amax"), ("gemm", "addmm")],
)
def test_any_other_override_declines_until_it_is_written(bench, kind, overload):
    bench.new("mine", kind, "--aten", overload)
    (report,) = bench.json("verify", "mine", "--dtype", "float32", code=1)["ops"]
    assert not report["dtypes"] and "declined: its kernel is not written yet" in report["skipped"]


@pytest.mark.slow
def test_the_generated_tests_pass_and_can_fail(bench):
    projects = [(f"my_{kind}", kind, "--backward") for kind in FORMULAS]
    projects += [
        ("add_2", "pointwise", "--aten", "add.Tensor"),
        ("mean_2", "reduction", "--aten", "mean.dim"),
    ]
    for project in projects:
        bench.new(*project)
    bench.new("wrong", kernels=("x * x + y", "x * x - y"))
    folders = [*(project[0] for project in projects), "wrong"]
    words = [sys.executable, "-m", "pytest", "-q", "-o", f"pythonpath={' '.join(folders)}", *folders]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    lines = subprocess.run(
        [*words, "--rootdir=."], capture_output=True, text=True, env=plain
    ).stdout.splitlines()
    assert lines[-1].startswith("12 failed, 69 passed"), "\n".join(lines)
    assert all("test_wrong" in line for line in lines if line.startswith("FAILED"))


def test_no_file_is_ever_overwritten(bench):
    Path("mine/tests").mkdir(parents=True)
    Path("mine/tests/test_mine.py").write_text("my own")
    bench.run("new-op", "mine", "--kind", "gemm", code=2)
    assert "test_mine.py exists already" in bench.err
    assert [path.read_text() for path in Path("mine").rglob("*") if path.is_file()] == ["my own"]


def test_a_failure_half_way_leaves_nothing(bench):
    Path("mine").mkdir()
    Path("mine/tests").write_text("a file where a folder must go")
    bench.run("new-op", "mine", "--kind", "gemm", code=1)
    assert "nothing was written" in bench.err and os.listdir("mine") == ["tests"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["My-Op"], "lower-case letters"),
        (["../up"], "lower-case letters"),
        (["x\n"], "lower-case letters"),
        (["lambda"], "reserved"),
        (["mine", "--pack", 'a"b'], "lower-case letters"),
        (["mine", "--vendor", "a\x1b[2J"], "invisible character"),
        (["mm"], "already an op named mm"),
        (["mine", "--aten", "mul"], "it has mul.Tensor"),
        (["mine", "--aten", "__class__"], "no overload"),
        (["mine", "--aten", "silu_"], "writes or views"),
        (["mine", "--aten", "t"], "writes or views"),
        (["mine", "--aten", "rms_norm"], "composes rms_norm"),
        (["mine", "--aten", "equal"], "other than tensors"),
        (["mine", "--aten", "silu", "--backward"], "keeps PyTorch's gradient"),
        (["mine", "--aten", "mm"], "of the kind gemm"),
    ],
)
def test_a_bad_request_says_why_and_writes_nothing(bench, words, cause):
    bench.run("new-op", *words, "--kind", "pointwise", code=2)
    assert cause in bench.err and not os.listdir()


def test_a_vendors_name_stays_text(bench):
    vendor = '"""芯片\\n: {{ 1 }} #, [x] \'s'
    assert read_manifest(bench.new("mine", "pointwise", "--vendor", vendor)).vendor == vendor


@pytest.mark.parametrize("name", ["plan", "reference", "cases", "kernels", "torch", "no"])
def test_a_name_that_the_project_also_uses_works(bench, name):
    bench.load(bench.new(name).parent)
    assert loading.DECLARATIONS[name].parameters == ["x", "y"]
