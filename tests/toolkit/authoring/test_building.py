import json
import os
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

import flag_gems
from flag_gems.backends import ConfigError, named_target
from flag_gems.runtime.packs.discovery import Pack
from flag_gems.runtime.shapes_file import read_calls, read_shapes
from flag_gems.runtime.triton_adapter.compiler import compiled_form
from flag_gems.toolkit.packs.compiling import launches_for
from tests.harness import Tensors, running_as

SAMPLES = Path(__file__).parents[2] / "samples"
SECOND_OP = '\nother = Operator("other", plan, reference=reference, cases=cases)\nmine = '


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def test_a_source_pack_takes_its_options_and_leaves_the_project_alone(bench):
    package = bench.new("mine", __init__=("\nmine = ", SECOND_OP))
    bench.edit(package / "flaggems-pack.yaml", "- mine", "- mine\n- other")
    before = {path: path.read_bytes() for path in Path("mine").rglob("*") if path.is_file()}
    options = ["--vendor", 'Ä "B": #1', "--op", "other", "--dtype", "float16,bfloat16", "--out", "wheels"]
    files = contents(bench.json("pack", "build", "mine", *options)["wheel"])
    manifest = yaml.safe_load(files["flaggems-pack.yaml"])
    assert [manifest[key] for key in ("vendor", "ops", "dtypes")] == [
        'Ä "B": #1',
        ["other"],
        ["float16", "bfloat16"],
    ]
    assert "kernels.py" in files and not any(name.startswith("precompiled") for name in files)
    assert {path: path.read_bytes() for path in Path("mine").rglob("*") if path.is_file()} == before


def test_a_target_that_fails_stops_the_build_unless_told_to_carry_on(bench):
    bench.new("mine")
    words = ["pack", "build", "mine", "--target", "ascend910b,sm_90", "--dtype", "float16", "--jobs", "2"]
    assert bench.json(*words, code=1)["wheel"] is None and not list(Path("mine/dist").glob("*.whl"))
    built = bench.json(*words, "--keep-going", "--keep-intermediate", code=1)
    assert list(built["failures"]) == ["ascend910b"] and list(built["kernels"]) == ["sm_90"]
    files = contents(built["wheel"])
    kernels = json.loads(files["precompiled/index.json"])["kernels"]
    assert len(kernels) == built["kernels"]["sm_90"] > 1
    for key, kernel in kernels.items():
        binary, _ = kernel["files"]
        assert files[f"precompiled/{key}/{binary}"].startswith(b"\x7fELF")
    assert "mine_kernel: compiled" in Path("mine/dist/logs/sm_90.log").read_text()
    assert "without its device" in Path("mine/dist/logs/ascend910b.log").read_text()
    assert ".target sm_90" in next(Path("mine/dist/intermediate/sm_90").glob("mine*/*.ptx")).read_text()


def test_a_kernel_that_does_not_compile_is_in_the_log(bench):
    bench.new("mine", kernels=("tl.arange(0, BLOCK)", "tl.arange(0, 3)"))
    built = bench.json("pack", "build", "mine", "--target", "sm_90", "--dtype", "float16", code=1)
    assert "mine_kernel" in built["failures"]["sm_90"]
    assert "power of 2" in Path("mine/dist/logs/sm_90.log").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a project's FOLDER"),
        (["."], "must hold one package"),
        (["mine", "--target", "sm_9"], "sm_90"),
        (["mine", "--op", "nine"], "did you mean 'mine'"),
        (["mine", "--dtype", "bf16"], "no dtype 'bf16'"),
        (["mine", "--jobs", "0"], "1 or more"),
        (["--shapes", "shapes.yaml"], "needs --target"),
        (["--shapes", "shapes.yaml", "--target", "sm_90"], "cannot be read"),
    ],
)
def test_a_bad_request_says_why(bench, words, cause):
    bench.new("mine")
    bench.run("pack", "build", *words, code=2)
    assert cause in bench.err and not list(Path().rglob("dist"))


@pytest.mark.parametrize(
    ("old", "new", "code", "cause"),
    [
        ('"0.1.0"', '"one"', 1, "one"),
        ("flag_gems.packs", "other", 2, "one entry point"),
        ("[project]", "[", 1, "build"),
    ],
)
def test_a_bad_pyproject_says_why(bench, old, new, code, cause):
    bench.edit(bench.new("mine").parent / "pyproject.toml", old, new)
    bench.run("pack", "build", "mine", code=code)
    assert cause in bench.err and not os.listdir("mine/dist")


def test_a_folder_takes_an_install_an_upgrade_and_an_uninstall(bench):
    package = bench.new("mine")
    (package / "dropped.py").write_text("")
    bench.run("pack", "install", bench.json("pack", "build", "mine")["wheel"], "--folder", "my packs")
    (package / "dropped.py").unlink()
    bench.edit(package.parent / "pyproject.toml", "0.1.0", "0.2.0")
    wheel = bench.json("pack", "build", "mine")["wheel"]
    bench.run("pack", "install", wheel, "--folder", "my packs")
    assert sorted(os.listdir("my packs")) == ["flaggems_mine", "flaggems_mine-0.2.0.dist-info"]
    assert "FLAGGEMS_PACK_PATH" in bench.err and not Path("my packs/flaggems_mine/dropped.py").exists()
    bench.load("my packs")
    (listed,) = bench.json("pack", "list", fresh=False)["packs"]
    assert (listed["version"], listed["ops"], listed["problem"]) == ("0.2.0", ["mine"], None)

    # Neither command may destroy a project's source.
    for words in (["install", wheel], ["uninstall", "mine"]):
        bench.run("pack", *words, "--folder", "mine", code=2)
        assert "left alone" in bench.err and (package / "kernels.py").exists()

    bench.edit(Path("my packs/flaggems_mine/flaggems-pack.yaml"), "format: 1", "format: 9")
    bench.run("pack", "uninstall", "mine", "--folder", "my packs")
    assert not os.listdir("my packs")
    bench.run("pack", "uninstall", "mine", code=2)
    bench.run("pack", "install", "mine/README.md", code=2)
    assert "cannot be read as a wheel" in bench.err


def test_a_recording_holds_every_kernel_that_the_run_launched_in_few_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAGGEMS_RECORD_SHAPES", str(path := tmp_path / "shapes.yaml"))
    new = Tensors()
    x, weight, out = new(40, 32), new(32, 16, grad=True), new(40, 16)
    with running_as("sm_90", ops=None, strict=False) as ran:
        for rows in range(17, 31):
            (x[:rows] @ weight).relu().sum().backward()
        torch.mm(x, weight.detach(), out=out).mul_(0.5).to(torch.bfloat16).T.contiguous()
        torch.cat([x, x]).softmax(-1)
    calls = read_calls(path)
    planned = launches_for(named_target("sm_90"), Pack(tmp_path, "recorded"), calls)
    assert {compiled_form(x) for x in ran.launches} <= {compiled_form(x) for x in planned}
    assert len(calls) < sum(record.triton for record in flag_gems.stats().values()) / 2
    assert "mm" in {workload.op.name for workload in read_shapes(path)}


def test_exact_calls_of_version_1_are_read(tmp_path):
    sample = SAMPLES / "shapes-exact-v1.yaml"
    (call,) = read_calls(sample)
    assert (call.op.name, call.overload, call.case.kwargs) == ("add", "add_.Tensor", {"alpha": 2})
    assert [(x.shape, x.dtype, x.storage) for x in call.case.args] == [((4, 8), torch.float32, 0)] * 2
    (tmp_path / "edited.yaml").write_text(sample.read_text().replace("float32", "load"))
    with pytest.raises(ConfigError, match="call 1: not as this flag_gems records"):
        read_calls(tmp_path / "edited.yaml")
