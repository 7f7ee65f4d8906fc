"""Packs that were built with no device, on the recording driver, with Triton's own cache empty."""

import json
import shutil
from pathlib import Path

import pytest

from flag_gems.dispatch.cpp import extension
from tests.launch.stand_in import run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(bench, on_stand_in, tmp_path):
    def run(*calls, **variables):
        cache = tmp_path / "triton cache"
        for kernel in list(cache.glob("*/*.cubin")):  # The C stubs that Triton launches through may stay.
            shutil.rmtree(kernel.parent)
        places = {"TRITON_CACHE_DIR": str(cache), "FLAGGEMS_PACK_PATH": str(tmp_path / "packs")}
        script = "tests.toolkit.authoring.counting_compilations"
        return json.loads(run_python(on_stand_in | places | variables, "-m", script, *calls))

    return run


def install(bench, *words):
    bench.run("pack", "install", bench.json("pack", "build", *words)["wheel"], "--folder", "packs")


def test_a_precompiled_pack_launches_with_the_compiler_never_called(bench, launch):
    bench.new("mine", "pointwise", "--aten", "silu")
    install(bench, "mine", "--target", "sm_80,sm_90", "--dtype", "bfloat16")
    wanted = {"launched": ["mine_kernel"], "compiled": []}
    assert launch("bfloat16") == wanted
    if not extension.problem():
        assert launch("bfloat16", USE_C_EXTENSION="1") == wanted


def test_another_chip_or_other_source_compiles_afresh(bench, launch):
    bench.new("mine", "pointwise", "--aten", "silu")
    wanted = {"launched": ["mine_kernel"], "compiled": ["mine_kernel"]}
    install(bench, "mine", "--target", "sm_80", "--dtype", "bfloat16")
    assert launch("bfloat16") == wanted
    install(bench, "mine", "--target", "sm_90", "--dtype", "bfloat16")
    bench.edit(Path("packs/flaggems_mine/kernels.py"), "(1 + tl.exp", "(2 + tl.exp")
    assert launch("bfloat16") == wanted


def test_the_first_step_of_a_recorded_run_compiles_nothing(bench, launch, tmp_path):
    first = launch("step bfloat16", FLAGGEMS_RECORD_SHAPES=str(tmp_path / "shapes.yaml"))
    assert len(first["compiled"]) == len(first["launched"]) == 3
    install(bench, "--shapes", "shapes.yaml", "--target", "sm_90")
    assert launch("step bfloat16") == {"launched": first["launched"], "compiled": []}
