"""The kernels of `precision="fp8"` against their references, and those against unquantised arithmetic."""

import pytest
import torch

import flag_gems
from flag_gems.ops.catalog import OPS
from flag_gems.ops.fp8.experts import Options, fp8_experts
from flag_gems.ops.fp8.rows import E4M3, attach, in_fp8, rows_reference
from flag_gems.ops.moe.reference import Gate, Layer
from flag_gems.runtime import calls
from tests.harness import DEVICE, Tensors, assert_accurate, exact, running_as, with_gradients
from tests.ops.test_quantized import needs_fp8, uneven

pytestmark = needs_fp8
CLAMP = [1.702, 1.5, -1.5, 1.5, 1.0]
BF16 = torch.bfloat16


def run(name, *args, form=None, **options):
    with running_as(form, **options) as witness:
        got = OPS[name](*args)
    assert witness.launches and flag_gems.stats()[name].native == 0
    return got, witness


def assert_as_reference(name, *args, **options):
    """An FP8 value may round the other way, but hardly any does, so truncation would show."""
    (got, witness), wanted = run(name, *args, **options), OPS[name].reference(*args)
    assert [x is None for x in got] == [x is None for x in wanted]
    for x, y in (pair for pair in zip(got, wanted, strict=True) if pair[0] is not None):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if x.dtype == E4M3:
            torch.testing.assert_close(x.float(), y.float(), rtol=2**-3, atol=2**-9)
            assert (x.float() != y.float()).float().mean() < 0.01
        else:
            assert_accurate(
                x, y.cpu(), dtype=BF16 if BF16 in (getattr(a, "dtype", a) for a in args) else None
            )
    return witness


def error(got, wanted):
    return ((got.cpu().double() - wanted.cpu()).norm() / wanted.norm()).item()


def dequantized(values, scales):
    return values.float() * scales


@pytest.mark.parametrize(("form", "width", "dtype"), [("sm_90", 100, BF16), ("sm_89", 2100, torch.float32)])
@pytest.mark.parametrize("centred", [False, True], ids=["RMSNorm", "LayerNorm"])
def test_a_norm_quantises_in_its_own_launch(centred, form, width, dtype):
    r = Tensors(dtype)
    x, weight, bias = uneven(r, 5, width) + 3, r(width), r(width) if centred else None
    args = x, r(5, width), weight, bias, 1e-5, centred, not centred, dtype, True, True
    assert assert_as_reference("fp8_norm", *args, form=form).kernels == ["norm"]
    _, total, mean, rstd, *_ = OPS["fp8_norm"].reference(*args)
    # A gradient with a large mean leaves LayerNorm's idle lanes larger than any value of the row.
    args = r(5, width) / 8 + 4, r(5, width) / 8, total, None, None, mean, rstd, [False, False], True
    assert assert_as_reference("fp8_norm_backward", *args, form=form).kernels == ["norm_backward"]
    assert_as_reference("fp8_norm_backward", *args[:3], weight, bias, mean, rstd, [True, centred], True)


def test_a_norm_holds_a_wider_row_than_usual_and_declines_one_that_cannot_fit():
    r = Tensors()
    args = r(2, 200), None, r(2, 200), r(200), None, None, r(2, 1).abs(), [True, False], True
    assert_as_reference("fp8_norm_backward", *args, form="sm_90", limits={"max_block": 256})
    with pytest.raises(flag_gems.FallbackError, match="too wide to quantise in one pass"):
        run("fp8_norm_backward", *args, form="sm_90", limits={"max_block": 128})


@pytest.mark.parametrize(
    ("activation", "clamp", "options"),
    [("silu", [], {}), ("gelu_tanh", [], {"block": 32, "rows": 2}), ("silu", CLAMP, {"wide": True})],
    ids=["whole rows", "looped", "clamped"],
)
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_the_gate_quantises_in_its_own_launch(activation, clamp, options, dtype):
    r = Tensors(dtype)
    gate, up = (uneven(r, 6, 160) / 4).view(2, 3, 160).tensor_split(2, -1)
    args = gate, up, activation, clamp, True, True
    assert assert_as_reference("fp8_gated", *args, form="sm_90", **options).kernels == ["fp8_gated"]
    assert_as_reference("fp8_gated", *args[:4], False, False, form="sm_90", **options)
    saved = OPS["fp8_gated"].reference(*args)[-2:]
    for wanted in ([True] * 3, [False] * 3):
        args = r(2, 3, 80), *saved, activation, clamp, wanted
        witness = assert_as_reference("fp8_gated_backward", *args, form="sm_90", **options)
        assert witness.kernels == ["fp8_gated_backward"]


def test_a_transposed_weight_keeps_its_values():
    weight = uneven(Tensors(), 2 * 130, 144).view(2, 130, 144)
    values, scales = rows_reference(weight)
    args = values.view(weight.shape), scales.view(2, 130, 1), None, None
    assert_as_reference("fp8_transpose", *args, form="sm_90")
    assert error(dequantized(*OPS["fp8_transpose"].reference(*args)[:2]), weight.mT) < 0.045


@pytest.mark.parametrize("size", [1.0, 1e-25, 1e25])
def test_a_weights_gradient_survives_one_massive_token(size):
    """That token rules the first column. The other columns' sums would flush to zero under one scale."""
    r = Tensors()
    grad, x = r(133, 48) * size, r(133, 32)
    x[0], x[0, 0] = 0, 1e6
    args = *rows_reference(grad), *rows_reference(x)
    assert_as_reference("fp8_transpose", *args, form="sm_89")
    a, a_scales, b, b_scales = OPS["fp8_transpose"].reference(*args)
    assert a.shape == (48, 144)
    got, wanted = (
        dequantized(a, a_scales).double() @ dequantized(b, b_scales).double().T,
        exact(grad)[0].T @ exact(x)[0],
    )
    assert error(got[:, 1:], wanted[:, 1:]) < 0.07 and error(got[:, 0], wanted[:, 0]) < 0.07


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, 300.0], ids=["NaN", "infinity", "overflow"])
def test_what_is_not_finite_is_never_clamped(fault):
    r = Tensors(torch.float16)
    x, large = r(3, 32), torch.full((32,), 30000.0, dtype=torch.float16, device=DEVICE)
    x[1, 5] = fault  # Its square, and its norm times `large`, overflow float16.
    saved = rows_reference(torch.full((3, 64), 300.0, device=DEVICE))
    small = x.clamp(-1, 1).nan_to_num(1).sign().where(x.abs() < 100, x)
    rstd = torch.full((3, 1), 1000.0, device=DEVICE)
    found = [
        run("fp8_gated", x, x, "silu", [], False, False)[0][1:3],
        run("fp8_gated_backward", x, *saved, "silu", [], [True, False, False])[0][2:4],
        run("fp8_norm", small, None, large, None, 1e-5, False, False, x.dtype, True, False)[0][-2:],
        run("fp8_norm_backward", x, None, x * 0, None, None, None, rstd, [False, False], True)[0][-2:],
    ]
    for rows in found:
        assert dequantized(*rows).isnan().all(1).tolist() == [False, True, False]
        assert dequantized(*run("fp8_transpose", *rows, None, None)[0][:2]).isnan().all()


def test_an_attached_copy_serves_only_the_values_that_it_was_made_from():
    x = Tensors()(4, 32)
    values, scales = rows_reference(x)
    assert in_fp8(attach(x, values, scales).view(2, 2, 32)).values is values
    assert in_fp8(x).values is not values
    assert in_fp8(attach(x, values, scales)[1:]).values.shape == (3, 32)
    assert error(dequantized(*in_fp8(attach(x, values, scales).neg_())), x) < 0.04


@pytest.mark.parametrize(
    ("form", "is_gpt_oss"), [("sm_90", False), ("sm_89", True)], ids=["plain", "gpt-oss"]
)
def test_experts_are_their_references_and_near_the_unquantised_ones(form, is_gpt_oss):
    """One expert gets more than a tile of places, one gets none, and some slots name no expert."""
    r, tokens, width, inner = Tensors(), 140, 32, 16
    ids = torch.tensor([[3, [0, 2, -1, 9][token % 4]] for token in range(tokens)], device=DEVICE)
    w1, w2 = r(4, 2 * inner, width, scale=0.2), r(4, width, inner, scale=0.2)
    w1, w2 = (w.mT.contiguous() if is_gpt_oss else w for w in (w1, w2))
    inputs = [x.requires_grad_() for x in (uneven(r, tokens, width) / 4, w1, w2, r(tokens, 2))]
    inputs += [r(4, 2 * inner, scale=0.2, grad=True)] * is_gpt_oss
    options = Options("silu", [1.702, 9, -9, 9, 1] * is_gpt_oss, is_gpt_oss, is_gpt_oss, True, True)

    def ours(x, w1, w2, weights, bias=None):
        return fp8_experts(x, w1, w2, bias, weights, ids, options)

    def unquantised(x, w1, w2, weights, bias=None):
        gate = Gate("silu", True, 1.702, 9) if is_gpt_oss else Gate("silu")
        return Layer(
            x, *((w1.mT, w2.mT) if is_gpt_oss else (w1, w2)), weights, ids.cpu(), gate, bias
        ).forward()

    with running_as(form):
        got = with_gradients(ours, *inputs)
    assert flag_gems.stats()["fp8_experts"].triton == flag_gems.stats()["fp8_experts_backward"].triton == 1
    assert flag_gems.stats()["quantize"].triton == 4  # x, the gradient, and each weight once.
    with calls.suspended():
        references = with_gradients(ours, *inputs)
    for x, reference, truth in zip(
        got, references, with_gradients(unquantised, *exact(*inputs)), strict=True
    ):
        assert error(x, reference) < 0.01 < error(x, truth) < 0.12
    assert not got[2][1].any() and not got[3][1].any()
