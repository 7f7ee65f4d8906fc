import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.modules import GemsRMSNorm
from tests.harness import DEVICE, Tensors, assert_accurate, check, every_dtype, every_form, exact, running_as

EPS = 1e-5


def norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:] if weight is None else weight.shape, weight, EPS)


def add_norm(x, residual, weight):
    total = x + residual
    return norm(total, weight), total


def fused(x, residual, weight):
    return flag_gems.fused_add_rms_norm(x.clone(), residual.clone(), weight.shape, weight, EPS)


@every_dtype
@every_form
@pytest.mark.parametrize("width", [3, 128, 1000, 4096])
def test_rows_that_fit_are_accurate_with_gradients(dtype, form, width):
    r = Tensors(dtype)
    ran = check(norm, r(2, 3, width, grad=True), r(width, grad=True), form=form)
    assert ran.kernels[:2] == ["norm", "norm_backward"]
    assert not ran.launches[0].arguments["LOOPED"]


@every_dtype
@pytest.mark.parametrize(("width", "forced"), [(40001, {}), (100, {"block": 32, "rows": 2, "wide": True})])
def test_wide_rows_are_looped_over(dtype, width, forced):
    r = Tensors(dtype)
    limits = {"processors": 2}
    ran = check(norm, r(3, width, grad=True), r(width, grad=True), form="sm_90", limits=limits, **forced)
    assert ran.kernels == ["norm", "rms_norm_slopes", "norm_backward", "sum_columns"]
    assert ran.launches[0].arguments["LOOPED"]


@pytest.mark.parametrize("function", [norm, fused], ids=["plain", "residual"])
def test_a_variant_of_the_backward_holds_twice_the_usual_row(function):
    r, limits = Tensors(torch.bfloat16), {"processors": 2, "max_block": 128}
    inputs = [r(5, 112, grad=True) for _ in range(1 + (function is fused))]
    whole = {"rows": 1, "block": 128, "warps": 32, "programs_per_processor": 1, "stages": 3}
    options = {"reference": add_norm if function is fused else norm, "roundings": 1.5, "limits": limits}
    ran = check(function, *inputs, r(112, grad=True), form="sm_90", **options, **whole)
    assert ran.kernels == ["norm", "rms_norm_backward_lean", "sum_columns"]


def test_many_rows_share_few_programs():
    r = Tensors()
    limits = {"processors": 2, "max_programs": 8}
    ran = check(norm, r(77, 40, grad=True), r(40, grad=True), form="ascend910b", limits=limits, rows=4)
    assert ran.kernels.count("norm") == 3


@every_dtype
@pytest.mark.parametrize("forced", [{}, {"block": 32}], ids=["whole", "looped"])
def test_the_fused_residual_has_gradients(dtype, forced):
    r = Tensors(dtype)
    inputs = r(5, 72, grad=True), r(5, 72, grad=True), r(72, grad=True)
    ran = check(fused, *inputs, reference=add_norm, form="sm_90", roundings=1.5, **forced)
    assert (ran.kernels.count("norm"), ran.kernels.count("norm_backward")) == (1, 1)


@every_dtype
@pytest.mark.parametrize("forced", [{}, {"block": 32}], ids=["whole", "looped"])
def test_the_fused_residual_works_in_place_in_one_launch(dtype, forced):
    r = Tensors(dtype)
    packed, weight = r(5, 2, 72), r(72)
    x, residual = packed.unbind(1)
    wanted, version = add_norm(*exact(x, residual, weight)), x._version
    with running_as("sm_90", **forced) as ran:
        results = flag_gems.fused_add_rms_norm(x, residual, (72,), weight, EPS)
    assert results[0] is x and results[1] is residual and x._version > version
    assert ran.kernels == ["norm"]
    assert_accurate(x, wanted[0], roundings=1.5)
    assert_accurate(residual, wanted[1])


def test_rows_that_cannot_be_written_in_place_are_computed_apart_and_copied():
    r = Tensors()
    x, residual, weight = r(3, 4, 8).transpose(0, 1), r(4, 3, 8), r(8)
    wanted = add_norm(*exact(x, residual, weight))
    with running_as() as ran:
        flag_gems.fused_add_rms_norm(x, residual, (8,), weight, EPS)
    assert ran.kernels == ["map_same", "norm"]
    assert_accurate(x, wanted[0])
    assert_accurate(residual, wanted[1])


@pytest.mark.parametrize(
    ("view", "copies"),
    [
        (lambda x: x[:, :, ::2], 0),
        (lambda x: x[0].T, 0),
        (lambda x: x[:1, :1].expand(3, 5, -1), 0),
        (lambda x: x.transpose(0, 1), 2),
        (lambda x: x.view(4, 3, 2, 16).permute(0, 3, 1, 2), 0),
    ],
    ids=["stepped", "transposed", "broadcast", "permuted", "channels last"],
)
def test_any_strides_give_pytorchs_values_and_strides(view, copies):
    r = Tensors()
    x = view(r(4, 6, 16)).requires_grad_()
    weight = r(2 * x.shape[-1])[::2].requires_grad_()
    ran = check(norm, x, weight)
    assert x.ndim == 4 or ran.kernels.count("map_same") == copies
    with running_as():
        got = norm(x, weight)
    assert got.stride() == norm(x, weight).stride()


def test_several_dimensions_no_weight_and_a_frozen_weight():
    r = Tensors()
    check(norm, r(3, 4, 5, grad=True), r(4, 5, grad=True))
    assert check(norm, r(3, 20, grad=True)).kernels == ["norm", "norm_backward"]
    assert check(norm, r(3, 20, grad=True), r(20)).kernels == ["norm", "norm_backward"]


def test_no_rows_give_a_zero_weight_gradient():
    r = Tensors()
    assert check(norm, r(0, 8, grad=True), r(8, grad=True)).kernels == ["map_same"]


@every_dtype
def test_the_default_eps_is_pytorchs(dtype):
    x = Tensors(dtype)(3, 16, scale=3e-4)
    with running_as():
        got = F.rms_norm(x, (16,))
    assert_accurate(got, F.rms_norm(x, (16,)).cpu().double())


def test_an_fp32_weight_keeps_the_inputs_dtype():
    r = Tensors(torch.bfloat16)
    x, weight = r(3, 16, grad=True), r(16, grad=True, dtype=torch.float32)
    check(norm, x, weight)
    with running_as():
        assert norm(x, weight).dtype == torch.bfloat16


def test_fp16_squares_do_not_overflow():
    check(norm, Tensors(torch.float16)(3, 64, scale=1e4))


@pytest.mark.parametrize("module", [torch.nn.RMSNorm, GemsRMSNorm])
def test_modules_reach_the_kernel(module):
    layer, x = module(16, eps=EPS, device=DEVICE), Tensors()(3, 16)
    with running_as() as ran:
        got = layer(x)
    assert ran.kernels == ["norm"]
    assert_accurate(got, norm(*exact(x)))


def test_a_wrong_shape_is_named():
    r = Tensors()
    with pytest.raises(RuntimeError, match=r"normalized_shape is \(8,\).*\(3, 16\)"):
        flag_gems.rms_norm(r(3, 16), (8,), r(8))
