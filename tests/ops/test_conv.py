import random

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl

import flag_gems
from flag_gems.ops.conv import kernels
from tests.harness import DEVICE, DTYPES, Tensors, check, every_dtype, interpreter_only, running_as

OPS = ("convolution", "convolution_backward")
aten = torch.ops.aten


def channels_last(x):
    return x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(x.requires_grad)


def launches_of(ran, kernel):
    return [launch for launch in ran.launches if launch.kernel.fn.__name__ == kernel]


@pytest.mark.parametrize("seed", range(24))
def test_random_layers_are_accurate_with_gradients(seed):
    pick = random.Random(seed)
    r, rank = Tensors(pick.choice([*DTYPES, torch.float64]), seed), pick.choice([1, 2, 2, 3])
    groups, inputs, outputs = pick.choice(
        [(1, 3, 5), (1, 16, 32), (2, 4, 3), (5, 1, 1), (3, 1, 2), (2, 3, 1)]
    )
    taps, stride, dilation = ([pick.randint(1, 5 - rank) for _ in range(rank)] for _ in range(3))
    padding = [pick.randint(0, 2) for _ in range(rank)]
    sizes = [(k - 1) * d + 1 + pick.randint(0, 4) for k, d in zip(taps, dilation, strict=True)]
    if transposed := pick.random() < 0.4:
        sizes = [2 * pad + pick.randint(1, 3) for pad in padding]
    extra = [pick.randrange(step) * transposed for step in stride]
    x = r(pick.randint(1, 2), groups * inputs, *sizes, grad=True)
    weight = r(*((groups * inputs, outputs) if transposed else (groups * outputs, inputs)), *taps, grad=True)
    x = channels_last(x) if pick.random() < 0.5 else x
    bias = r(groups * outputs, grad=True) if pick.random() < 0.7 else None
    geometry = (stride, padding, dilation, transposed, extra, groups)
    check(aten.convolution, x, weight, bias, *geometry, ops=OPS, roundings=8 if r.dtype.itemsize == 8 else 1)
    assert [flag_gems.stats()[op].triton for op in OPS] == [1, 1]


@pytest.mark.parametrize("last", [False, True], ids=["planar", "channels last"])
@pytest.mark.parametrize(("form", "wide"), [("sm_90", False), ("ascend910b", True)])
def test_a_layer_of_several_tiles_keeps_its_layout(form, wide, last):
    r = Tensors(torch.bfloat16)
    x, weight = r(2, 48, 9, 8, grad=True), r(48, 48, 2, 1, grad=True)
    x = channels_last(x) if last else x
    ran = check(F.conv2d, x, weight, r(48, grad=True), form=form, ops=OPS, wide=wide)
    assert {launch.arguments["x_c"] for launch in launches_of(ran, "correlate")} == {1}
    assert (launches_of(ran, "weight_gradient")[0].arguments["INDEX"] == tl.int64) == wide
    with running_as(ops=OPS):
        y = F.conv2d(x, weight)
        grads = torch.autograd.grad(y, (x, weight), y)
    layout = torch.channels_last if last else torch.contiguous_format
    assert all(result.is_contiguous(memory_format=layout) for result in (y, *grads))


@pytest.mark.parametrize(("groups", "kernel"), [(1, "weight_gradient"), (16, "depthwise_weight_gradient")])
def test_a_long_sum_for_the_weight_is_split(groups, kernel):
    r = Tensors(torch.float16)
    x, weight = channels_last(r(1, 16, 25, 25)), r(16, 16 // groups, 1, 2, grad=True)
    ran = check(lambda *x: F.conv2d(*x, groups=groups), x, weight, form="sm_90", ops=OPS)
    assert launches_of(ran, kernel)[0].arguments["parts"].shape[0] == 2


@pytest.mark.parametrize(
    ("dtype", "sizes", "taps", "options"),
    [
        (torch.bfloat16, (7, 6), (2, 7), {"padding": (1, 3)}),
        (torch.float32, (10, 5), (3, 3), {"stride": (2, 1), "dilation": (2, 1), "padding": (2, 0)}),
        (torch.float32, (1, 2, 3), (2, 1, 4), {"padding": (1, 0, 4)}),
    ],
)
def test_depthwise_windows_slide_over_channels_last(dtype, sizes, taps, options):
    r, convolve = Tensors(dtype), getattr(F, f"conv{len(sizes)}d")
    inputs = channels_last(r(2, 64, *sizes, grad=True)), r(64, 1, *taps, grad=True), r(64, grad=True)
    chip = {"form": "sm_90", "limits": {"processors": 1}}
    ran = check(lambda *x: convolve(*x, groups=64, **options), *inputs, ops=OPS, **chip)
    assert "slide" in ran.kernels and "slide_weight_gradient" in ran.kernels


def test_a_sliding_window_takes_no_infinity_from_outside_it():
    r = Tensors()
    x, weight, grad = channels_last(r(2, 64, 4, 7)), r(64, 1, 1, 3), channels_last(r(2, 64, 4, 5))
    x[0, 1, 2, 0] = x[1, 2, 0, 6] = grad[0, 3, 1, 4] = torch.inf
    geometry = ([1, 1], [0, 0], [1, 1], False, [0, 0], 64)

    def both_passes():
        grads = aten.convolution_backward(grad, x, weight, [64], *geometry, [True] * 3)
        return aten.convolution(x, weight, None, *geometry), *grads

    with running_as("sm_90", ops=OPS, limits={"processors": 1}) as ran:
        got = both_passes()
    assert [name for name in ran.kernels if "slide" in name] == ["slide", "slide_weight_gradient", "slide"]
    torch.testing.assert_close(got, both_passes(), equal_nan=True)


def test_dividing_by_a_reciprocal_is_exact():
    divisors = torch.tensor([1, 2, 3, 7, 112, 65537, 2**30 + 1, 2**31 - 1], dtype=torch.int32)
    last = (2**31 - 1) // divisors * divisors
    x = torch.stack([divisors * 0, divisors - 1, divisors, last - 1, last, divisors * 0 + (2**31 - 1)])
    with running_as():
        got = flag_gems.pointwise()(kernels.quotient_by_reciprocal)(x.to(DEVICE), divisors.to(DEVICE))
    assert torch.equal(got.cpu(), x // divisors)


def test_a_strided_input_gradient_multiplies_each_tap_once():
    r = Tensors()
    ran = check(
        lambda *x: F.conv2d(*x, stride=2, padding=1), r(1, 2, 8, 8, grad=True), r(3, 2, 3, 3), ops=OPS
    )
    assert [launch.arguments["TAPS"] for launch in launches_of(ran, "correlate")] == [9, 1, 2, 2, 4]


@pytest.mark.parametrize("wanted", range(3))
def test_only_the_masked_gradients_are_made(wanted):
    r, mask = Tensors(), [place == wanted for place in range(3)]
    arguments = (r(2, 4, 3), r(2, 3, 5), r(4, 3, 3), [4], [1], [0], [1], False, [0], 1, mask)
    with running_as(ops=OPS):
        got = aten.convolution_backward(*arguments)
    assert [grad is not None for grad in got] == mask
    torch.testing.assert_close(got[wanted], aten.convolution_backward(*arguments)[wanted])


@every_dtype
def test_an_empty_batch_gives_zero_gradients(dtype):
    r = Tensors(dtype)
    check(F.conv2d, r(0, 3, 5, 5, grad=True), r(4, 3, 2, 2, grad=True), r(4, grad=True), ops=OPS)
    assert flag_gems.stats()["convolution_backward"].triton == 1


@pytest.mark.parametrize("groups", [1, 2])
def test_nan_reaches_only_the_windows_that_hold_it(groups):
    r = Tensors()
    x, weight = r(1, 2, 6, 6), r(2, 2 // groups, 3, 3)
    x[0, 1, 0, 5], x[0, 0, 4, 1] = torch.nan, torch.inf
    with running_as(ops=OPS) as ran:
        got = F.conv2d(x, weight, padding=1, groups=groups)
    assert ran.launches
    torch.testing.assert_close(got, F.conv2d(x, weight, padding=1, groups=groups), equal_nan=True)


def test_the_tf32_setting_of_matmuls_does_not_round_a_convolution(request):
    x, eye = torch.full((1, 16, 4), 1 + 2**-13, device=DEVICE), torch.eye(16, device=DEVICE)[..., None]
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with running_as("sm_80", ops=OPS) as ran:
        assert torch.equal(F.conv1d(x, eye), x)
    assert "correlate" in ran.kernels


@interpreter_only
@pytest.mark.parametrize("groups", [1, 4])
def test_integers_are_exact(groups):
    x = torch.arange(2 * 4 * 5 * 5).view(2, 4, 5, 5) * (2**40 + 1)
    weight = (torch.arange(4 * 4 * 9) % 7 - 3).view(4, 4, 3, 3)[:, : 4 // groups]
    with running_as(ops=OPS) as ran:
        got = F.conv2d(x, weight, torch.arange(4), groups=groups)
    assert ran.launches and torch.equal(got, F.conv2d(x, weight, torch.arange(4), groups=groups))


@pytest.mark.parametrize(
    "call",
    [
        lambda r: F.conv2d(r(1, 3, 4, 4), r(2, 2, 3, 3)),
        lambda r: F.conv2d(r(1, 2, 2, 4), r(2, 2, 3, 3)),
        lambda r: F.conv2d(r(1, 2, 4, 4), r(2, 2, 3, 3), r(3)),
        lambda r: F.conv2d(r(1, 2, 4, 4), r(2, 2, 3, 3), padding=-1),
        lambda r: F.conv2d(r(1, 4, 4, 4), r(3, 2, 3, 3), groups=2),
        lambda r: F.conv_transpose2d(r(1, 2, 4, 4), r(2, 2, 3, 3), output_padding=1),
    ],
)
def test_invalid_layers_raise_pytorchs_error(call):
    with running_as(ops=OPS, strict=False) as ran, pytest.raises(RuntimeError):
        call(Tensors())
    assert not ran.launches
