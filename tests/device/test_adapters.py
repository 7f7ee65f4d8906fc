"""LoRA's and FP8's matmuls on Hopper: switching descriptors, full pipelines, and cuBLAS's limits."""

import pytest
import torch

import flag_gems
from flag_gems.ops.linear.ops import adapted_mm_op, adapter_gradients_op
from flag_gems.ops.quantized.row_scaled_ops import row_scaled_mm_op
from flag_gems.runtime import calls
from flag_gems.runtime.engine import current_engine
from tests.device.scenario import (
    assert_ran,
    assert_step_as_accurate,
    assert_within,
    batch,
    decoder,
    never_tiny,
    normal,
    poison_free_memory,
    result_and_gradients,
    with_lora,
)
from tests.harness import DEVICE

pytestmark = never_tiny
BF16, ROUNDING = torch.bfloat16, 2.0**-8
TOKENS, INPUTS, OUTPUTS = 4100, 4096, 14336


@pytest.fixture(autouse=True)
def _on_hopper():
    if not current_engine().executor.target(torch.device(DEVICE, 0)).is_hopper:
        pytest.skip("needs a Hopper chip")


def repeated(run):
    """A race would show as a result that changes."""
    poison_free_memory()
    first = run()
    assert all(torch.equal(run(), first) for _ in range(20))
    return first


def adapter(rank, is_forward):
    """As large as the layer's own result, so that a lost step shows."""
    up = normal(OUTPUTS, rank).T if is_forward else normal(rank, OUTPUTS)
    return normal(TOKENS, 3 * rank, std=rank**-0.5)[:, rank:-rank], up


@pytest.mark.parametrize("is_forward", [True, False])
@pytest.mark.parametrize("rank", [8, 16, 48, 128])
def test_an_adapter_as_more_steps(rank, is_forward):
    a, b = normal(TOKENS, INPUTS, std=INPUTS**-0.5), normal(OUTPUTS, INPUTS).T
    args = a, b if is_forward else b.contiguous(), *adapter(rank, is_forward), normal(TOKENS, OUTPUTS)
    got = repeated(lambda: calls.run(adapted_mm_op, *args))
    assert_within(ROUNDING, got, adapted_mm_op.reference(*(x.float() for x in args)))
    assert_ran("adapted_mm")


@pytest.mark.parametrize("rank", [8, 16, 32])
def test_both_gradients_from_one_read(rank):
    grad, (hidden, up), written = normal(TOKENS, OUTPUTS), adapter(rank, True), normal(TOKENS, rank)
    got = repeated(
        lambda: calls.run(adapter_gradients_op, grad, hidden, up.T, written, 2.0, 1.0, torch.float32)
    )
    assert_within(1e-4, got, grad.float().T @ hidden.float())
    assert_within(ROUNDING, written, 2 * grad.float() @ up.float().T)
    assert_ran("adapter_gradients")


@pytest.mark.parametrize("is_forward", [True, False])
@pytest.mark.parametrize("rank", [8, 16, 48])
def test_an_adapter_beside_fp8(rank, is_forward):
    a, left = flag_gems.quantize(normal(TOKENS, INPUTS, std=INPUTS**-0.5))
    b, right = flag_gems.quantize(normal(OUTPUTS, INPUTS))
    args = a, b.T, left, right.T, normal(TOKENS, OUTPUTS), *adapter(rank, is_forward)
    got = repeated(lambda: row_scaled_mm_op(*args, BF16, True))
    assert_within(ROUNDING, got, row_scaled_mm_op.reference(*args, torch.float32, True))


def test_a_lora_step_takes_them_by_default():
    assert_step_as_accurate(with_lora(decoder()), batch(rows=8, layout="dense"), BF16)
    assert_ran("adapted_mm", "cast_adapters")


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_cublas_takes_an_fp8_layers_matmuls_and_agrees_with_our_kernel(scaling):
    inputs, upstream = [normal(1024, 2048), normal(512, 2048)], normal(1024, 512)

    def results(policy):
        with flag_gems.use_gems(policy=policy):
            flag_gems.reset_stats()
            found = result_and_gradients(
                lambda x, w: flag_gems.fp8_linear(x, w, None, scaling), inputs, upstream
            )
            return found, flag_gems.stats()["quantized_mm"].triton

    (ours, all_three), (got, left_to_us) = results("triton"), results("auto")
    assert_within(2 * ROUNDING, got, ours)
    if tuple(map(int, torch.version.cuda.split("."))) >= (12, 9):
        assert (all_three, left_to_us) == (3, 1 if scaling == "block" else 0)
