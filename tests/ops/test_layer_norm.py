import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from flag_gems.ops.norm import ops, reference
from tests.accelerator import run_as_accelerator
from tests.harness import Tensors, assert_accurate, check, every_dtype, exact, running_as

OPS = ["native_layer_norm", "native_layer_norm_backward"]
SMALL_CHIP = {"max_block": 256, "processors": 3}
PATHS = {
    "held": ((5, 60), ["norm"]),
    "looped": ((3, 300), ["norm"]),
    "shared": ((2, 300), ["channel_moments", "merge_moments", "map_normalised"]),
}
every_path = pytest.mark.parametrize(("shape", "kernels"), PATHS.values(), ids=PATHS)


def layer_norm(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


@every_dtype
def test_a_row_that_fits_is_read_once_each_way(dtype):
    new = Tensors(dtype)
    inputs = new(2, 19, 96, grad=True), new(96, grad=True), new(96, grad=True)
    witness = check(layer_norm, *inputs, ops=OPS, form="sm_90")
    assert witness.kernels == ["norm", "norm_backward", "sum_columns", "sum_columns"]


@every_path
def test_any_width(shape, kernels):
    new = Tensors()
    inputs = new(*shape, grad=True), new(shape[1], grad=True), new(shape[1], grad=True)
    witness = check(layer_norm, *inputs, ops=OPS, form="sm_90", limits=SMALL_CHIP, wide=True)
    assert witness.kernels[: len(kernels)] == kernels
    assert ("channel_products" in witness.kernels) == (shape[1] > 256)


@every_path
def test_a_large_mean_does_not_cost_the_variance_its_precision(shape, kernels):
    x = Tensors()(*shape) + 10_000
    with running_as("sm_90", ops=OPS, limits=SMALL_CHIP) as witness:
        rstd = torch.native_layer_norm(x, shape[1:], None, None, 0.0)[2]
    assert witness.kernels == kernels
    # Inputs are multiples of 2**-10. A sum of raw squares would be wrong by several times the variance.
    torch.testing.assert_close(
        rstd.cpu().double(), exact(x)[0].std(1, False, True) ** -1, rtol=2**-10, atol=0
    )


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_only_the_wanted_gradients_are_computed(wanted):
    new = Tensors()
    inputs = [new(*shape, grad=grad) for shape, grad in zip([(7, 33), (33,), (33,)], wanted, strict=True)]
    witness = check(layer_norm, *inputs, ops=OPS)
    assert witness.kernels.count("sum_columns") == sum(wanted[1:])
    assert (witness.launches[1].arguments["grad_x"] is not None) == wanted[0]


def test_an_accelerator_keeps_statistics_in_fp32():
    x = Tensors(torch.bfloat16)(4, 50)
    _, mean, rstd = run_as_accelerator(ops.layer_norm, x, [50], None, None, 1e-5)
    assert mean.dtype == rstd.dtype == torch.float32
    assert_accurate(rstd, torch.native_layer_norm(*exact(x), [50], None, None, 1e-5)[2])


def test_an_empty_batch_gives_the_parameters_zero_gradients():
    new = Tensors()
    witness = check(layer_norm, new(0, 8, grad=True), new(8, grad=True), new(8, grad=True), ops=OPS)
    assert len(witness.launches) == 2


def test_the_fallbacks_statistics_of_empty_rows_are_pytorchs():
    x = torch.empty(3, 0)
    expected = torch.native_layer_norm(x, [0], None, None, 1e-5)[1:]
    torch.testing.assert_close(reference.statistics(x, 1, 1e-5), expected, equal_nan=True)


def test_a_short_weight_gets_pytorchs_error():
    new = Tensors()
    with running_as(ops=OPS, strict=False) as witness, pytest.raises(RuntimeError, match="weight"):
        layer_norm(new(2, 8), new(4))
    assert not witness.launches


@pytest.mark.parametrize("seed", range(10))
def test_any_shape_strides_and_dtype(seed):
    pick = random.Random(seed)
    new = Tensors(pick.choice([torch.float32, torch.float64]), seed)
    x = new(*(pick.choice([3, 4, 17]) for _ in range(3))).permute(pick.sample(range(3), 3)).requires_grad_()
    shape = x.shape[-pick.randint(1, 3) :]
    weight, bias = (pick.choice([None, new(*shape, 2)[..., 0].requires_grad_()]) for _ in range(2))
    function = lambda x, weight, bias: F.layer_norm(x, shape, weight, bias)  # noqa: E731
    witness = check(
        function,
        x,
        weight,
        bias,
        ops=OPS,
        form=pick.choice([None, "sm_90"]),
        roundings=16 if x.dtype == torch.float64 else 2,
    )
    assert "norm_backward" in witness.kernels
