"""Batch norm and group norm."""

import random

import pytest
import torch
import torch.nn.functional as F

from flag_gems.ops.norm import channel_ops
from tests.accelerator import run_as_accelerator
from tests.harness import Tensors, assert_accurate, check, every_dtype, exact, running_as

OPS = ["native_batch_norm", "native_batch_norm_backward", "native_group_norm", "native_group_norm_backward"]
SMALL_CHIP = {"max_block": 512, "processors": 1}
FORWARD = ["channel_moments", "merge_moments", "channel_norm"]
BACKWARD = ["channel_products", "merge_products", "channel_norm_backward"]

both_formats = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)


def batch_norm(x, weight=None, bias=None):
    return torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0]


def group_norm(x, weight=None, bias=None):
    return F.group_norm(x, 2, weight, bias)


both_norms = pytest.mark.parametrize("norm", [batch_norm, group_norm])


@both_norms
@both_formats
@pytest.mark.parametrize("splits", [1, 2, 7])
def test_programs_share_a_statistic_with_no_copy(norm, layout, splits):
    new = Tensors()
    x = new(3, 6, 5, 7).contiguous(memory_format=layout).requires_grad_()
    options = {"form": "sm_90", "limits": SMALL_CHIP, "splits": splits, "block": 16, "wide": splits == 2}
    witness = check(norm, x, new(6, grad=True), new(6, grad=True), ops=OPS, **options)
    assert witness.kernels[:6] == FORWARD + BACKWARD


@every_dtype
def test_parameters_may_be_fp32_beside_a_half_type(dtype):
    new = Tensors()
    x = new(4, 6, 3, 3, dtype=dtype, grad=True)
    assert check(batch_norm, x, new(6, grad=True), new(6, grad=True), ops=OPS).kernels == FORWARD + BACKWARD


@both_formats
def test_a_large_mean_does_not_cost_the_variance_its_precision(layout):
    x = (Tensors()(4, 3, 9, 9) + 10_000).contiguous(memory_format=layout)
    with running_as("sm_90", ops=OPS, block=16, splits=3) as witness:
        rstd = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-9)[2]
    assert witness.kernels == FORWARD
    # Inputs are multiples of 2**-10. A sum of raw squares would be wrong by several times the variance.
    torch.testing.assert_close(
        rstd.cpu().double(), exact(x)[0].std((0, 2, 3), False) ** -1, rtol=2**-10, atol=0
    )


def test_more_partial_sums_than_a_tile_holds_are_merged_in_a_loop():
    new = Tensors()
    inputs = new(1, 80, 3, grad=True), new(80, grad=True), new(80, grad=True)
    merge = check(group_norm, *inputs, ops=OPS, form="sm_90", limits=SMALL_CHIP).launches[1].arguments
    assert merge["entries"] > merge["BLOCK"]


def test_training_updates_strided_running_statistics_and_evaluation_uses_them():
    new = Tensors()
    x, weight, running = new(5, 4, 3, grad=True), new(4, grad=True), new(4, 2).abs()
    wanted = exact(running)[0]
    mean, variance = (values.contiguous() for values in wanted.unbind(1))
    F.batch_norm(*exact(x), mean, variance, training=True, momentum=0.3)
    with running_as(ops=OPS):
        torch.native_batch_norm(x, weight, None, *running.unbind(1), True, 0.3, 1e-5)
    assert_accurate(running, torch.stack([mean, variance], 1))

    def evaluate(x, weight, mean, variance):
        return torch.native_batch_norm(x, weight, None, mean, variance, False, 0.3, 1e-5)[0]

    witness = check(evaluate, x, weight, *running.t().contiguous(), ops=OPS)
    assert "channel_moments" not in witness.kernels
    assert witness.kernels[-3:] == BACKWARD


@pytest.mark.parametrize("training", [True, False])
def test_an_accelerator_keeps_the_inputs_strides_and_fp32_statistics(training):
    new = Tensors(torch.bfloat16)
    x, weight, mean, variance = new(3, 4, 5, 6).transpose(2, 3), new(4), new(4).float(), new(4).abs().float()
    wanted = F.batch_norm(*exact(x, mean, variance, weight), training=training)
    y, *saved = run_as_accelerator(
        channel_ops.batch_norm, x, weight, None, mean, variance, training, 0.1, 1e-5
    )
    assert y.stride() == x.stride()
    assert [(values.shape, values.dtype) for values in saved] == [((4,), torch.float32)] * 2
    assert_accurate(y, wanted)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_strides_and_dtype(seed):
    pick = random.Random(seed)
    new = Tensors(pick.choice([torch.float32, torch.float64]), seed)
    shape = [
        pick.choice([5, 9]),
        pick.choice([8, 10]),
        *(pick.choice([1, 3]) for _ in range(pick.randint(0, 3))),
    ]
    order = pick.sample(range(len(shape)), len(shape))
    x = new(*(shape[dim] for dim in order)).movedim(tuple(range(len(shape))), order)
    inputs = [x, new(shape[1], 2)[:, 0], new(shape[1])]
    for wanted in pick.sample(inputs, pick.randint(1, 3)):
        wanted.requires_grad_()
    norm = pick.choice([batch_norm, group_norm])

    def reference(*inputs):  # PyTorch's CPU kernel for batch norm's gradient ignores the weight's stride.
        return norm(*(tensor.contiguous() for tensor in inputs))

    witness = check(
        norm, *inputs, reference=reference, ops=OPS, roundings=16 if x.dtype == torch.float64 else 2
    )
    assert "channel_products" in witness.kernels
