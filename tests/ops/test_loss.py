import random

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, DTYPES, Tensors, check, interpreter_only, running_as, with_gradients

ELEMENTWISE = [F.mse_loss, F.smooth_l1_loss, F.binary_cross_entropy]
OPS = ["nll_loss_forward", "nll_loss_backward"]
OPS += [loss.__name__ + suffix for loss in ELEMENTWISE for suffix in ("", "_backward")]
SMALL_CHIP = {"max_block": 256, "processors": 1}

every_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


def classes(*values):
    return torch.tensor(values, device=DEVICE)


@every_reduction
def test_nll_loss_of_more_rows_than_one_program_takes(reduction):
    new = Tensors()
    x, target = new(7, 600).t().requires_grad_(), (torch.arange(1200, device=DEVICE) % 7)[::2]

    def loss(x, weight):
        return F.nll_loss(x, target.to(x.device), weight, ignore_index=2, reduction=reduction)

    witness = check(loss, x, new(7, 2).abs()[:, 0], ops=OPS, form="sm_90", wide=True, roundings=4)
    assert next(launch for launch in witness.launches if "losses" in launch.arguments).programs == 5


@every_reduction
@pytest.mark.parametrize("target", [(-100, -100), (2, -100)])
def test_ignored_rows_and_other_classes_do_not_reach_the_loss(reduction, target):
    x = torch.tensor([[0.5, -torch.inf, 1], [torch.nan] * 3], device=DEVICE, requires_grad=True)
    wanted = with_gradients(lambda x: F.nll_loss(x, classes(*target), reduction=reduction), x)
    with running_as(ops=OPS) as witness:
        got = with_gradients(lambda x: F.nll_loss(x, classes(*target), reduction=reduction), x)
    assert {"nll_loss", "map_nll_gradient"} <= set(witness.kernels)
    torch.testing.assert_close(got, wanted, equal_nan=True)


@interpreter_only
@pytest.mark.parametrize("bad", [4, -1, 2**32])
def test_a_bad_class_is_an_error_in_both_directions(bad):
    x, one = Tensors()(2, 4), torch.ones(())
    with running_as(ops=OPS):
        with pytest.raises(IndexError, match="not one of the classes"):
            F.nll_loss(x, classes(0, bad))
        with pytest.raises(IndexError, match="not one of the classes"):
            torch.ops.aten.nll_loss_backward(one, x, classes(0, bad), None, 1, -100, one)


@pytest.mark.parametrize("loss", ELEMENTWISE)
def test_a_mean_reads_its_inputs_once_whatever_their_common_layout(loss):
    new = Tensors()
    x, target = new(23, 29).sigmoid().t().requires_grad_(), new(23, 29).sigmoid().t()
    witness = check(loss, x, target, ops=OPS, form="sm_90", limits=SMALL_CHIP, wide=True)
    assert witness.kernels[:2] == ["sum_terms", "add_up"]
    assert witness.launches[0].programs * witness.launches[0].arguments["BLOCK"] < x.numel()


def test_a_mean_in_fp16_does_not_overflow_where_the_sum_would():
    x = torch.full((3000,), 30.0, dtype=torch.float16, device=DEVICE)
    zeros = torch.zeros_like(x)
    with running_as(ops=OPS) as witness:
        assert F.mse_loss(x, zeros).item() == 900
    assert witness.kernels == ["sum_terms", "add_up"]


def test_certain_predictions_have_a_finite_binary_cross_entropy():
    x = torch.tensor([0.0, 0, 1, 1, 1e-30], device=DEVICE, requires_grad=True)
    target = torch.tensor([0.0, 1, 0, 1, 0], device=DEVICE)
    wanted = with_gradients(lambda x: F.binary_cross_entropy(x, target, reduction="none"), x)
    with running_as(ops=OPS) as witness:
        got = with_gradients(lambda x: F.binary_cross_entropy(x, target, reduction="none"), x)
    assert len(witness.launches) == 2
    torch.testing.assert_close(got, wanted, atol=0, rtol=1e-6)


@interpreter_only
@every_reduction
@pytest.mark.parametrize("bad", [1.5, torch.nan])
def test_a_value_that_is_no_probability_is_an_error(reduction, bad):
    x = torch.tensor([0.5, bad, 0.5])
    with (
        running_as(ops=OPS),
        pytest.raises(RuntimeError, match="inputs and targets should be"),
    ):
        F.binary_cross_entropy(x, torch.ones(3), reduction=reduction)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_strides_and_dtype(seed):
    pick = random.Random(seed)
    new = Tensors(pick.choice([*DTYPES, torch.float64]), seed)
    shape = [pick.choice([1, 3, 17]) for _ in range(pick.randint(0, 3))]
    loss, reduction = pick.choice(ELEMENTWISE), pick.choice(["none", "mean", "sum"])
    x, target = (
        new(*shape, 2).sigmoid()[..., 0],
        new(*shape[::-1]).sigmoid().permute([*range(len(shape))][::-1]),
    )
    extra = [new(*shape[1:]).abs()] if loss is F.binary_cross_entropy else []
    roundings = 8 if x.dtype == torch.float64 else 1
    witness = check(
        lambda *inputs: loss(*inputs, reduction=reduction),
        x.requires_grad_(),
        target,
        *extra,
        ops=OPS,
        roundings=roundings,
    )
    assert witness.kernels[-1].endswith("_gradient")
