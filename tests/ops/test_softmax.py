import random

import pytest
import torch

from flag_gems.ops.softmaxes import ops
from tests.accelerator import run_as_accelerator
from tests.harness import DEVICE, DTYPES, Tensors, assert_accurate, check, every_dtype, running_as

OPS = ["softmax", "log_softmax", "safe_softmax", "softmax_backward", "log_softmax_backward"]
SMALL_CHIP = {"max_block": 256, "processors": 2}
INF, NAN = float("inf"), float("nan")

both_kinds = pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])


def check_along(function, x, dim, **options):
    def terms(y, gradient):
        # The gradient is y * (g - sum(g * y)), and no g exceeds 1.
        return y, gradient.abs() + y if function is torch.softmax else gradient

    return check(lambda x: function(x, dim), x, ops=OPS, form="sm_90", terms=terms, **options)


@both_kinds
@every_dtype
def test_a_row_that_fits_takes_one_launch_each_way(function, dtype):
    x = Tensors(dtype)(3, 5, 77, scale=3, grad=True)
    assert check_along(function, x, -1).kernels == ["softmax", "softmax_backward"]


@both_kinds
@pytest.mark.parametrize(("shape", "dim"), [((5, 333), 1), ((2, 70, 40), 1)])
def test_rows_that_do_not_fit_are_looped_over(function, shape, dim):
    x = Tensors()(*shape, scale=3, grad=True)
    witness = check_along(function, x, dim, limits=SMALL_CHIP, splits=1, wide=True)
    assert [launch.arguments["LOOPED"] for launch in witness.launches] == [True, True]


@both_kinds
@pytest.mark.parametrize(("shape", "dim"), [((1, 333), 1), ((301, 3), 0)])
def test_few_wide_rows_are_shared_among_programs(function, shape, dim):
    x = Tensors()(*shape, scale=3, grad=True)
    witness = check_along(function, x, dim, limits=SMALL_CHIP)
    assert witness.kernels == ["softmax_spans", "softmax", "softmax_backward_spans", "softmax_backward"]
    assert all(launch.programs > SMALL_CHIP["processors"] for launch in witness.launches)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax])
@pytest.mark.parametrize(
    "variant", [{"block": 256}, {"block": 32, "splits": 1}, {"block": 32, "splits": 3}], ids=str
)
def test_special_values_are_as_in_pytorch(function, variant):
    x = Tensors()(6, 150)
    x[0, :140] = -INF
    x[1] = -INF
    x[2, 77] = NAN
    x[3, 149] = INF
    x[4] = -3e38
    x[5] = -INF
    x[5, 3] = NAN
    wanted = function(x, 1)
    with running_as(ops=OPS, **variant) as witness:
        got = function(x, 1)
    assert witness.kernels[-1] == "softmax"
    torch.testing.assert_close(got, wanted, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        (torch.softmax, ops.softmax, ops.softmax_backward),
        (torch.log_softmax, ops.log_softmax, ops.log_softmax_backward),
    ],
)
def test_half_to_float_widens_the_result_and_narrows_the_gradient(function, forward, backward):
    x, grad = Tensors(torch.float16)(4, 50), Tensors(seed=1)(4, 50)
    y = run_as_accelerator(forward, x, 1, True)
    grad_x = run_as_accelerator(backward, grad, y, 1, torch.float16)
    assert (y.dtype, grad_x.dtype) == (torch.float32, torch.float16)
    leaf = x.cpu().double().requires_grad_()
    assert_accurate(y, function(leaf, 1))
    assert_accurate(grad_x, torch.autograd.grad(function(leaf, 1), leaf, grad.cpu().double())[0])


def test_a_bad_dimension_gets_pytorchs_error():
    with running_as(ops=OPS, strict=False) as witness, pytest.raises(IndexError):
        torch.softmax(torch.ones(2, 3, device=DEVICE), 2)
    assert not witness.launches


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_strides_and_dtype(seed):
    pick = random.Random(seed)
    shape = [pick.choice([1, 2, 3, 19]) for _ in range(pick.randint(1, 4))]
    dim = pick.randrange(-len(shape), len(shape))
    function = pick.choice([torch.softmax, torch.log_softmax])
    x = Tensors(pick.choice([*DTYPES, torch.float64]), seed)(*shape[:-1], shape[-1] * 2)
    x = x[..., :: pick.choice([1, 2])].permute(pick.sample(range(len(shape)), len(shape))).requires_grad_()
    witness = check(
        lambda x: function(x, dim),
        x,
        ops=OPS,
        form=pick.choice([None, "sm_90"]),
        roundings=8 if x.dtype == torch.float64 else 4,
    )
    assert {"softmax", "softmax_backward"} <= set(witness.kernels)
