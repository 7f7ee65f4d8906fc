"""What the tuned kernels compile to on sm_90. This needs no GPU, and says nothing of measured speed."""

from dataclasses import asdict

import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.compiler import compile_offline
from flag_gems.runtime.triton_adapter.gluon import why_no_gluon
from flag_gems.toolkit.audit import inspect_launch
from flag_gems.toolkit.audit.calls import Call, plan_calls

SM_90 = named_target("sm_90")


def plan_of(op, label, dtype=torch.bfloat16, **forced):
    (case,) = (case for case in OPS[op].cases(dtype) if case.label == label)
    conditions = Conditions(SM_90, forced={"specialised": False, **forced})
    return make_plan(OPS[op], case.args, case.kwargs, conditions)


def sound_code(op, label, dtype=torch.bfloat16, **forced):
    """Each launch's code. All of it fits, has no stack, and divides in no inner loop."""
    codes = []
    for launch in plan_of(op, label, dtype, **forced).launches:
        inspection = inspect_launch(launch, SM_90)
        assert inspection.findings == ()
        assert (inspection.code.stack_bytes, inspection.code.hot_divisions) == (0, 0)
        codes.append(inspection.code)
    return codes


def assert_asynchronous(code):
    assert list(code.matrix) == ["HGMMA"]
    assert code.tma_loads
    assert not code.serialised


@pytest.mark.parametrize(
    ("op", "label"),
    [
        ("mm", "up 4096 forward"),
        ("mm", "up 4096 input gradient"),
        ("mm", "up 4096 weight gradient"),
        ("mm", "square 4096 both transposed"),
        ("addmm", "bert up"),
        ("addmm", "residual 4096"),
        ("bmm", "experts"),
        ("adapted_mm", "up forward"),
    ],
)
def test_large_matmuls_use_warpgroups_and_the_copy_engine_both_ways(op, label):
    (code,) = sound_code(op, label)
    assert_asynchronous(code)
    assert code.tma_stores
    assert not code.stores


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_taking_the_log_sums_leaves_the_matmuls_overlapped(dtype):
    assert_asynchronous(sound_code("project_logits", "vocabulary 128256", dtype)[0])


def test_an_adapter_leaves_an_fp8_matmuls_instructions_overlapped():
    (launch,) = plan_of("row_scaled_mm", "down with a residual").launches
    inspection = inspect_launch(launch, SM_90)
    assert inspection.findings == () and inspection.code.matrix == {"QGMMA": 4, "HGMMA": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "label", "fields"),
    [
        ("mm", "q 64 rows", {"block_n": 32, "splits": 1, "stages": 8}),
        ("gated_gemm", "SwiGLU 4096 rows", {"block_n": 256, "persistent": True}),
        ("gemm", "gelu training", {"block_n": 128, "stages": 3, "warps": 4}),
    ],
)
def test_the_tuner_is_offered_forms_of_one_launch_that_pass_the_audit(op, label, fields):
    offered = map(asdict, plan_of(op, label).choice.candidates())
    (launch,) = plan_of(op, label, **next(x for x in offered if fields.items() <= x.items())).launches
    assert inspect_launch(launch, SM_90).findings == ()


@pytest.mark.slow
@pytest.mark.parametrize("op", ["gemm", "row_scaled_mm"])
def test_a_tile_of_fp32_that_is_added_to_a_narrower_result_fits(op):
    def square(dtype, order=None):
        return TensorSpec.dense((4096, 4096), dtype, order)

    wide, half, fp8 = square(torch.float32), torch.bfloat16, torch.float8_e4m3fn
    scales = TensorSpec.dense((4096, 1), torch.float32), TensorSpec.dense((1, 4096), torch.float32)
    args = {
        "gemm": (square(half), square(half), None, wide, None, half, False, None),
        "row_scaled_mm": (square(fp8), square(fp8, (1, 0)), *scales, wide, None, None, half, True),
    }
    (launch,) = make_plan(OPS[op], args[op], {}, Conditions(SM_90)).launches
    assert inspect_launch(launch, SM_90).findings == ()


def test_a_long_matmul_is_split_and_summed_with_wide_accesses():
    matmul, total = sound_code("mm", "long k", splits=4)
    assert_asynchronous(matmul)
    assert list(total.loads) == list(total.stores) == [128]


def test_a_thread_loads_only_eight_vectors_of_many_parts():
    inspection = inspect_launch(plan_of("mm", "long k").launches[1], SM_90)
    assert inspection.findings == () and inspection.code.loads == {128: 8}


@pytest.mark.parametrize(("label", "mnemonic"), [("up 16 rows", "HMMA"), ("up 64 rows", "HGMMA")])
def test_few_rows_stream_the_weight_two_programs_at_a_time(label, mnemonic):
    (code,) = sound_code("mm", label)
    assert list(code.matrix) == [mnemonic]
    assert list(code.loads) == [128]
    assert code.resident_programs >= 2


@pytest.mark.parametrize(
    ("op", "label"),
    [
        ("attention", "head 64 length 4096 full"),
        ("attention", "head 128 grouped"),
        ("attention", "head 128 boolean mask"),
        ("attention", "head 64 additive mask dropout"),
        ("attention", "head 256 causal"),
        ("attention_backward", "head 64 length 4096 full"),
        ("attention_backward", "head 128 grouped"),
        ("attention_backward", "head 64 boolean mask"),
    ],
)
def test_attention_uses_warpgroups_and_the_copy_engine(op, label):
    products = [code for code in sound_code(op, label) if code.matrix]  # Not those that list a mask's tiles.
    assert len(products) == (1 if op == "attention" else 2)
    for code in products:
        assert_asynchronous(code)
        # Two warpgroups, so that one multiplies during the other's softmax.
        assert code.occupancy >= 256 / 2048


@pytest.mark.skipif(bool(why_no_gluon()), reason=str(why_no_gluon()))
@pytest.mark.parametrize("op", ["attention", "attention_backward"])
def test_attentions_hopper_form_passes_the_audit_with_three_warpgroups(op):
    launches = plan_of(op, "head 128 grouped", specialised=True).launches
    inspections = [inspect_launch(launch, SM_90) for launch in launches]
    assert not any(inspection.findings for inspection in inspections)
    (code,) = (inspection.code for inspection in inspections if inspection.code.matrix)
    assert_asynchronous(code)
    assert code.tma_stores and code.occupancy == 384 / 2048


@pytest.mark.parametrize(
    ("op", "label", "occupancy"),
    [
        ("rms_norm", "width 4096 llama", 0.5),
        ("rms_norm", "width 131072", 0.5),
        ("fused_add_rms_norm", "width 16384", 0.25),
        ("rms_norm_backward", "width 4096 residual", 0.25),
        ("rms_norm_backward", "width 32768", 0.25),
        ("rope", "transformers head 128", 0.25),
        ("rope_", "interleaved", 0.25),
    ],
)
def test_memory_bound_kernels_move_16_bytes_at_a_time(op, label, occupancy):
    codes = sound_code(op, label)
    main = codes[-2] if op.endswith("backward") else codes[0]
    for widths in (main.loads, main.stores):
        # All but the one statistic of each row.
        assert 128 * widths[128] >= 0.8 * sum(bits * count for bits, count in widths.items())
    assert main.occupancy >= occupancy


@pytest.mark.parametrize(("op", "width"), [("rms_norm_backward", 16384), ("fused_add_rms_norm", 32768)])
def test_a_candidate_holds_a_wide_row_whole_and_does_not_spill(op, width):
    *_, whole = plan_of(op, f"width {width}").choice.candidates()
    assert whole.block == width
    assert len(sound_code(op, f"width {width}", **asdict(whole))) == 1 + op.endswith("backward")


def test_a_softmax_over_an_images_classes_exchanges_nothing_between_warps():
    (launch,) = plan_of("log_softmax", "segmentation 21").launches
    inspection = inspect_launch(launch, SM_90)
    assert (inspection.findings, inspection.code.shared_bytes) == ((), 0)


@pytest.mark.parametrize(
    ("op", "label", "most"),
    [
        ("mm", "up 4096 forward", 1.0),
        ("mm", "kv 16 rows", 1.2),
        ("attention", "head 128 grouped", 1.0),
        ("attention_backward", "head 128 length 4096 causal", 1.55),  # Both kernels read q, k, v and grad.
        ("rms_norm", "width 4096 residual", 1.0),
        ("rms_norm_backward", "width 4096", 1.05),
        ("rope", "transformers head 128", 1.0),
    ],
)
def test_plans_move_little_more_than_their_arguments_and_results(op, label, most):
    plan = plan_of(op, label)
    assert 1 <= Call(op, "bfloat16", label, plan).moved_bytes / plan.least_bytes <= most


@pytest.mark.parametrize(
    ("chip", "op", "dtype", "label"),
    [
        ("sm_80", "mm", "bfloat16", "q 4096 forward, unaligned"),
        ("sm_80", "attention", "bfloat16", "head 128 grouped"),
        ("sm_90", "attention_backward", "float32", "head 128 grouped"),
        ("sm_90", "embedding_bag", "float16", "mean, unaligned"),
        ("sm_90", "grouped_mm", "float32", "mixtral up weight gradient, TF32"),
        ("sm_90", "isin", "float32", "stop tokens"),
        ("sm_90", "select_backward", "float32", "first token, unaligned"),
        ("sm_90", "sort", "bfloat16", "experts"),
        ("sm_90", "weight_int8pack_mm", "float32", "up 16 rows"),
    ],
)
def test_the_forms_that_press_hardest_on_registers_and_loads_have_no_finding(chip, op, dtype, label):
    target = named_target(chip)
    (call,) = (call for call in plan_calls([OPS[op]], [dtype], target, False) if call.label == label)
    for launch in call.plan.launches:
        assert inspect_launch(launch, target).findings == ()


@pytest.mark.parametrize(
    ("chip", "label", "weak"),
    [
        ("sm_90", "up 4096 forward", False),
        ("sm_90", "up 4096 input gradient", True),
        ("sm_90", "up 4096 weight gradient", True),
        ("sm_80", "up 4096 weight gradient", False),
    ],
)
def test_tf32_that_hopper_must_transpose_is_left_to_pytorch(chip, label, weak):
    (case,) = (case for case in OPS["mm"].cases(torch.float32) if case.label == label)
    plan = make_plan(OPS["mm"], case.args, case.kwargs, Conditions(named_target(chip), tf32=True))
    assert bool(plan.why_slower) == weak


@pytest.mark.parametrize("op", ["floor", "ceil", "rsqrt"])
def test_subnormals_are_not_flushed(op):
    plan = make_plan(OPS[op], (TensorSpec.dense((4096,), torch.float32),), {}, Conditions(SM_90))
    (launch,) = plan.launches
    assert ".ftz" not in compile_offline(launch, SM_90).asm["ptx"]


@pytest.mark.slow
def test_attention_takes_one_instruction_for_an_exponential():
    ptx = compile_offline(plan_of("varlen_attention", "packed head 64").launches[1], SM_90).asm["ptx"]
    assert "ex2.approx.ftz.f32" in ptx and "ex2.approx.f32" not in ptx
    assert (
        plan_of("programmable_attention", "three hooks").launches[-1].options["enable_reflect_ftz"] is False
    )


@pytest.mark.slow
def test_an_fp8_cache_that_is_widened_first_is_not_read_by_single_bytes():
    tile = {"walked": 32, "stages": 5, "warps": 4, "tma": True, "widens_first": True}
    launch = plan_of("latent_attention", "deepseek fp8", **tile).launches[1]
    inspection = inspect_launch(launch, SM_90)
    assert inspection.findings == () and inspection.code.resident_programs == 2
    ptx = compile_offline(launch, SM_90).asm["ptx"]
    assert "ld.shared.b8" not in ptx and "cvt.bf16.f16" not in ptx
