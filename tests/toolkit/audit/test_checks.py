"""Each check fails on a kernel with that flaw, and passes on the same kernel without it."""

import dataclasses
import os

import pytest

from flag_gems.backends import named_target
from flag_gems.toolkit.audit import inspect_launch, launch_findings, survey
from tests.toolkit.audit.flawed_kernels import copying, describing, multiplying, summing

SM_80, SM_90, SM_100, GFX942 = map(named_target, ("sm_80", "sm_90", "sm_100", "gfx942"))
both_vendors = pytest.mark.parametrize("target", [SM_90, GFX942], ids=lambda target: target.name)


def failed(launch, target):
    return {finding.check for finding in launch_findings(launch, target)}


@both_vendors
def test_a_kernel_that_does_not_compile_is_reported_with_the_cause(target):
    (finding,) = launch_findings(copying(target, block=1000), target)
    assert finding.check == "compile"
    assert "power of 2" in finding.message


def test_shared_memory_is_held_against_each_chips_limit():
    sm_89 = named_target("sm_89")
    assert failed(multiplying(SM_80, k=128, stages=5), SM_80) == set()
    (finding,) = launch_findings(multiplying(sm_89, k=128, stages=5), sm_89)
    assert str(finding) == "fit: 131072 bytes of shared memory; the chip has 101376"
    assert failed(multiplying(GFX942, k=256, stages=3), GFX942) == {"fit"}


def test_too_many_threads_do_not_fit():
    assert failed(copying(GFX942, block=8192, warps=16), GFX942) == set()
    assert failed(copying(GFX942, block=8192, warps=32), GFX942) == {"fit"}


def test_too_large_a_grid_does_not_fit():
    launch = dataclasses.replace(copying(GFX942), programs=GFX942.max_programs + 1)
    assert failed(launch, GFX942) == {"fit"}


@both_vendors
def test_a_loop_that_carries_more_than_the_registers_hold_spills(target):
    assert failed(summing(target, per_thread=32), target) == set()
    assert failed(summing(target, per_thread=128, warps=1024 // target.warp_size), target) == {"spill"}


@pytest.mark.parametrize(
    ("target", "mnemonic"), [(SM_80, "HMMA"), (SM_90, "HGMMA"), (SM_100, "UTCHMMA"), (GFX942, "v_mfma")]
)
def test_a_plain_matmul_uses_the_chips_matrix_instruction(target, mnemonic):
    inspection = inspect_launch(multiplying(target), target)
    assert inspection.findings == ()
    assert list(inspection.code.matrix) == [mnemonic]


@pytest.mark.parametrize("target", [SM_90, SM_100], ids=lambda target: target.name)
def test_too_few_warps_for_the_newer_matrix_instruction_are_found(target):
    (finding,) = launch_findings(multiplying(target, warps=2), target)
    assert finding.check == "matrix"
    assert finding.message.endswith("found HMMA")


def test_a_short_tile_may_use_the_older_matrix_instruction():
    assert failed(multiplying(SM_90, m=32), SM_90) == set()


@both_vendors
def test_half_precision_multiplied_as_fp32_is_found(target):
    assert failed(multiplying(target, "widened", m=32), target) == {"matrix"}


def test_a_call_among_warpgroup_matmuls_serialises_them():
    assert failed(multiplying(SM_90, stages=3), SM_90) == set()
    assert "serialised" in failed(multiplying(SM_90, "prints", stages=3), SM_90)


def test_one_instruction_a_matmul_is_not_taken_for_serialisation():
    assert failed(multiplying(SM_90, k=16), SM_90) == set()


def test_a_descriptor_that_does_not_reach_a_copy_engine_is_found():
    code = inspect_launch(describing(SM_90), SM_90).code
    assert (code.tma_loads, code.tma_stores) == (1, 1)
    assert failed(describing(SM_90), SM_90) == set()
    assert "tma" in failed(describing(SM_80), SM_80)


@both_vendors
def test_narrow_access_to_aligned_tensors_is_found(target):
    good, bad = (inspect_launch(copying(target, opaque=opaque), target) for opaque in (False, True))
    accesses = 1024 // (4 * target.warp_size)
    assert good.findings == ()
    assert good.code.loads == good.code.stores == {128: accesses // 4}
    assert [finding.check for finding in bad.findings] == ["width", "width"]
    assert bad.code.loads == bad.code.stores == {32: accesses}


@both_vendors
def test_narrow_access_to_an_unaligned_tensor_is_not_a_finding(target):
    inspection = inspect_launch(copying(target, address=4), target)
    assert inspection.findings == ()
    assert inspection.code.loads


@both_vendors
def test_the_code_that_prints_a_failed_assertion_is_not_counted(target):
    plain, checked = (inspect_launch(copying(target, checks_indices=x), target) for x in (False, True))
    assert checked.findings == ()
    assert (checked.code.loads, checked.code.stores) == (plain.code.loads, plain.code.stores)


@both_vendors
def test_division_in_a_loop_is_counted(target):
    assert inspect_launch(summing(target, 32), target).code.hot_divisions == 0
    assert inspect_launch(summing(target, 32, divisor=77), target).code.hot_divisions > 0


def test_occupancy_is_bounded_by_whichever_resource_runs_out():
    by_threads = inspect_launch(copying(SM_90), SM_90).code
    assert (by_threads.resident_programs, by_threads.occupancy) == (16, 1.0)
    by_memory = inspect_launch(multiplying(SM_80, k=128, stages=5), SM_80).code
    assert (by_memory.resident_programs, by_memory.occupancy) == (1, 128 / 2048)
    by_registers = inspect_launch(summing(SM_90, 64, warps=8), SM_90).code
    assert 88 <= by_registers.registers <= 128  # 64K registers hold two such programs, not three.
    assert (by_registers.resident_programs, by_registers.occupancy) == (2, 512 / 2048)


def test_a_target_with_no_offline_compiler_prunes_nothing():
    interpreter = named_target("interpreter")
    assert launch_findings(copying(interpreter, block=1000), interpreter) == []


def test_a_compiler_that_crashes_costs_only_its_own_kernel(monkeypatch):
    def inspect(launch, target):
        if launch.arguments["BLOCK"] == 2048:
            os._exit(134)
        return inspect_launch(launch, target)

    monkeypatch.setattr(survey, "inspect_launch", inspect)
    launches = [copying(GFX942, block) for block in (1024, 2048, 1024)]
    results = [list(map(str, result.findings)) for result in survey.inspect_all(launches, GFX942, jobs=2)]
    assert results == [[], ["compile: the compiler crashed"], []]
