import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.ops.quantized import matmul_ops, ops
from flag_gems.ops.quantized.cublas import is_faster_in_cublas
from flag_gems.ops.quantized.matmuls import ALL_SCALINGS, ATEN_SCALINGS
from flag_gems.ops.quantized.scalings import FP8, LARGEST, SCALINGS, dequantize
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.triton_adapter import interpreter_repairs
from flag_gems.toolkit.audit import inspect_launch
from tests.harness import (
    DEVICE,
    DTYPES,
    INTERPRETED,
    Tensors,
    assert_accurate,
    check,
    every_dtype,
    every_form,
    exact,
    interpreter_only,
    running_as,
    with_gradients,
)

E4M3, E5M2 = FP8
ATEN_OPS = ("scaled_mm", "scaled_mm_v2", "int_mm", "weight_int8pack_mm")
COVERS = {"tensor": (2**20, 2**20), "row": (1, 2**20), "group": (1, 128), "block": (128, 128)}

needs_fp8 = pytest.mark.skipif(
    "float8_e4m3fn" not in current_engine().executor.target(torch.device(DEVICE, 0)).dtypes,
    reason="this device has no FP8",
)
fp8_forms = pytest.mark.parametrize("form", ["sm_90", "sm_89"], ids=["hopper", "portable"])


def spread(scale, scaling, shape):
    rows, cols = (torch.arange(size) // step for size, step in zip(shape, COVERS[scaling], strict=True))
    return scale.cpu().double()[rows[:, None], cols]


def uneven(r, rows, cols):
    """Magnitudes differ from row to row and from group to group, so that a misplaced scale shows."""
    return r(rows, cols) * (
        1 + torch.arange(rows, device=DEVICE)[:, None] % 7 + torch.arange(cols, device=DEVICE) // 64
    )


def operands(m, k, n, scalings, dtypes=(E4M3, E4M3), seed=0):
    """a, b and their scales, and the product of their dequantised values in fp64."""
    r = Tensors(seed=seed)
    (a, left), (b, right) = (
        ops.quantize_reference(uneven(r, lines, k) / 16, dtype, scaling)
        for lines, dtype, scaling in zip((m, n), dtypes, scalings, strict=True)
    )
    x, y = (
        q.cpu().float().double() * spread(scale, scaling, q.shape)
        for q, scale, scaling in zip((a, b), (left, right), scalings, strict=True)
    )
    return (a, b.T, left, right.T), x @ y.T


@pytest.mark.parametrize(("dtype", "name"), [(E4M3, "fp8e4nv"), (E5M2, "fp8e5")])
def test_the_interpreter_converts_fp8_as_pytorch_does_and_saturates(dtype, name):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(dtype).float()
    np.testing.assert_array_equal(interpreter_repairs.decode(codes.numpy(), name), values.numpy())
    finite = values[values.isfinite()].sort().values
    ties = (finite[1:] + finite[:-1]) / 2
    x = torch.cat([finite, ties, ties * 1.001, ties * 0.999, torch.tensor([1e9, -torch.inf, torch.nan])])
    wanted = x.clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype).float()
    np.testing.assert_array_equal(
        interpreter_repairs.decode(interpreter_repairs.encode(x.numpy(), name), name), wanted
    )


@needs_fp8
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(("dtype", "half_step"), [(E4M3, 16), (E5M2, 4096), (torch.int8, 0.5)])
def test_quantising_fills_the_range_and_rounds_to_nearest(dtype, half_step, scaling):
    for x in (uneven(Tensors(), 130, 200).bfloat16(), uneven(Tensors(), 200, 130).T):
        with running_as("sm_90") as witness:
            q, scale = flag_gems.quantize(x, dtype, scaling)
        assert witness.launches and q.is_contiguous() and q.dtype == dtype
        steps, values = spread(scale, scaling, x.shape), q.cpu().float().double()
        assert ((values - x.cpu().double() / steps).abs() <= half_step * 1.001).all()
        assert values.abs().max() == LARGEST[dtype]
        wanted, wanted_scale = ops.quantize_reference(x, dtype, scaling)
        assert torch.equal(scale, wanted_scale) and torch.equal(q.float(), wanted.float())


@needs_fp8
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", [E4M3, torch.int8])
def test_zeros_stay_zeros_and_nan_and_infinity_are_not_lost(dtype, scaling):
    x = torch.zeros(3, 20, device=DEVICE)
    assert not dequantize(*flag_gems.quantize(x, dtype, scaling)).any()
    for special in (torch.nan, -torch.inf):
        x[1, 7] = special
        values = dequantize(*flag_gems.quantize(x, dtype, scaling))
        assert values[1].isnan().all() and values[0].isnan().all() == (scaling in ("tensor", "block"))


def test_a_row_longer_than_a_tile_takes_two_passes():
    x = Tensors()(3, 700)
    with running_as("sm_80", limits={"max_block": 512}, wide=True) as witness:
        q, scale = flag_gems.quantize(x, torch.int8)
    assert "quantize_tiles" not in witness.kernels
    torch.testing.assert_close((q, scale), ops.quantize_reference(x, torch.int8, "row"), rtol=0, atol=0)


@needs_fp8
@fp8_forms
@pytest.mark.parametrize("scalings", ALL_SCALINGS, ids="-".join)
def test_each_pair_of_scalings(scalings, form):
    args, wanted = operands(136, 272, 144, scalings, (E5M2, E4M3))
    bias = Tensors(torch.float16)(144)
    with running_as(form) as witness:
        got = flag_gems.quantized_mm(*args, bias, torch.float16)
    assert_accurate(got, wanted + bias.cpu())
    assert witness.launches[-1].arguments["A_ACCESS"] == ("tma" if form == "sm_90" else "pointers")


@pytest.mark.parametrize("scalings", [("tensor", "row"), ("row", "tensor"), ("row", "row")], ids="-".join)
def test_int8_scales_that_could_also_be_those_of_blocks(scalings):
    args, wanted = operands(5, 40, 9, scalings, (torch.int8,) * 2)
    assert_accurate(flag_gems.quantized_mm(*args, out_dtype=torch.float32), wanted)


@needs_fp8
def test_any_shape_layout_and_split():
    rng = random.Random(0)
    for seed in range(20):
        scalings = rng.choice(ALL_SCALINGS)
        kinds = [FP8, FP8[::-1]] + [(torch.int8,) * 2] * 2 * (scalings[0] in ("tensor", "row"))
        m, k, n = rng.choice([0, 1, 5, 70]), rng.choice([0, 1, 40, 300]), rng.choice([1, 33, 130])
        (a, b, *scales), wanted = operands(m, k, n, scalings, rng.choice(kinds), seed)
        a, b = rng.choice([a, a.T.contiguous().T]), rng.choice([b, b.contiguous()])
        with running_as(rng.choice([None, "sm_90"]), splits=rng.choice([1, 2, 4]), wide=seed % 2):
            got = flag_gems.quantized_mm(a, b, *scales, None, rng.choice(DTYPES[:2]), seed % 3 == 0)
        assert_accurate(got, wanted)


@needs_fp8
@pytest.mark.parametrize("scalings", ATEN_SCALINGS, ids="-".join)
def test_both_scaled_mm_ops_and_their_out_forms(scalings):
    (a, b, left, right), wanted = operands(144, 272, 160, scalings)
    kinds = {"tensor": "TensorWise", "row": "RowWise", "group": "BlockWise1x128", "block": "BlockWise128x128"}
    recipes = [getattr(F.ScalingType, kinds[scaling]) for scaling in scalings]
    # F.scaled_mm wants groups by line for b too, and blocks with k first and padded to a multiple of 4.
    newer = [left, right if scalings[1] in ("tensor", "row") else right.T]
    newer = [
        F.pad(x, (0, 1), value=9.0).T if s == "block" else x for x, s in zip(newer, scalings, strict=True)
    ]
    listed = [[newer[0]], [recipes[0].value], [], [newer[1]], [recipes[1].value], []]
    outs = [torch.empty(shape, dtype=torch.bfloat16, device=DEVICE) for shape in (0, (144, 160))]
    with running_as(ops=ATEN_OPS) as witness:
        results = [
            torch._scaled_mm(a, b, left, right, out_dtype=torch.bfloat16),
            F.scaled_mm(a, b, newer[0], recipes[0], newer[1], recipes[1]),
        ]
        torch._scaled_mm(a, b, left, right, out_dtype=torch.bfloat16, out=outs[0])
        torch.ops.aten._scaled_mm_v2.out(a, b, *listed, None, torch.bfloat16, out=outs[1])
    assert witness.kernels.count("gemm") == 4
    for got in (*results, *outs):
        assert_accurate(got, wanted)


@needs_fp8
def test_scaled_mm_agrees_with_pytorch_and_leaves_it_fp8_results():
    args, _ = operands(32, 64, 48, ("tensor", "tensor"))
    options = {"bias": Tensors(torch.bfloat16)(48), "out_dtype": torch.bfloat16}
    wanted, narrow = torch._scaled_mm(*args, **options), torch._scaled_mm(*args)
    with running_as(ops=ATEN_OPS, strict=False) as witness:
        got = [torch._scaled_mm(*args, **options, use_fast_accum=fast) for fast in (False, True)]
        left = torch._scaled_mm(*args)
    assert [launch.arguments["PRECISION"] for launch in witness.launches] == ["fp8", "fp8_fast"]
    for out in got:
        assert_accurate(out, wanted.cpu().double())
    assert torch.equal(left.float(), narrow.float())


@needs_fp8
@pytest.mark.parametrize(("is_one_signed", "least", "most"), [(False, 5e-4, 3e-3), (True, 0.03, 0.12)])
def test_fast_sums_cost_little_unless_the_terms_have_one_sign(is_one_signed, least, most):
    """On an H100 this checks the interpreter's model of those sums."""
    if not INTERPRETED and not current_engine().executor.target(torch.device(DEVICE, 0)).is_hopper:
        pytest.skip("other chips sum otherwise")
    x = Tensors()(2, 16, 4096)
    (a, left), (b, right) = (
        ops.quantize_reference(each, E4M3, "row") for each in (x.abs() if is_one_signed else x)
    )
    wanted = torch.mm(*exact(dequantize(a, left), dequantize(b, right).T))
    with running_as("sm_90", splits=1, block_n=16):
        found = (
            flag_gems.quantized_mm(a, b.T, left, right.T, None, torch.float32, fast) for fast in (False, True)
        )
        precise, fast = ((got.cpu() - wanted).norm() / wanted.norm() for got in found)
    assert precise < least < fast < most


@pytest.mark.parametrize(
    ("sizes", "scalings", "changes", "wanted"),
    [
        ((72, 32, 48), ("row", "row"), {"fast": True}, True),
        ((72, 512, 128), ("group", "block"), {}, True),
        ((64, 32, 48), ("row", "row"), {}, False),
        ((72, 40, 48), ("row", "row"), {}, False),
        ((72, 32, 48), ("row", "row"), {"out_dtype": torch.float32}, False),
        ((72, 32, 48), ("row", "row"), {"bias": torch.zeros(48)}, False),
        ((72, 32, 48), ("tensor", "tensor"), {}, False),
        ((72, 384, 128), ("group", "block"), {}, False),
        ((70, 512, 128), ("group", "block"), {}, False),
        ((72, 512, 128), ("group", "block"), {"fast": True}, False),
    ],
)
def test_cublas_is_offered_only_calls_like_those_that_it_won(sizes, scalings, changes, wanted):
    (a, b, left, right), _ = operands(*sizes, scalings)
    left = left.T.contiguous().T  # As `quantize` lays out the scales of groups.
    options = {"bias": None, "out_dtype": torch.bfloat16, "fast": False} | changes
    assert is_faster_in_cublas(a, b, left, right, **options) == wanted


@every_form
@pytest.mark.parametrize("splits", [1, 3])
def test_int_mm_is_exact(form, splits):
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(-128, 128, shape, generator=generator, dtype=torch.int8)
        for shape in ((72, 1200), (1200, 24))
    )
    a[0], b[:, 0] = 127, 127
    a[0, 0] = 126  # An odd sum above 2^24, which fp32 cannot hold.
    wanted, a, b = a.long() @ b.long(), a.to(DEVICE), b.to(DEVICE)
    out = torch.empty(72, 24, dtype=torch.int32, device=DEVICE)
    with running_as(form, ops=ATEN_OPS, splits=splits) as witness:
        got = torch._int_mm(a, b)
        torch._int_mm(a, b.T.contiguous().T, out=out)
    assert witness.kernels.count("gemm") == 2 and got.dtype == torch.int32
    assert torch.equal(got.cpu().long(), wanted) and torch.equal(out, got)


@every_dtype
@pytest.mark.parametrize(("rows", "form"), [(3, "sm_80"), (72, "sm_90")])
def test_int8_weights(dtype, rows, form):
    r = Tensors(dtype)
    weight, scale = ops.quantize_reference(r(40, 48), torch.int8, "row")
    x, scale = r(rows, 48, grad=True), scale.to(dtype)
    check(
        flag_gems.int8_linear,
        *(x, weight, scale, r(40, grad=True)),
        reference=lambda x, weight, scale, bias: F.linear(x, weight * scale, bias),
        form=form,
    )
    with running_as(form, ops=ATEN_OPS) as witness:
        got = torch._weight_int8pack_mm(x.detach(), weight, scale[:, 0])
    x, weight, scale = exact(x, weight, scale)
    assert witness.kernels == ["gemm"] and got.dtype == dtype
    assert_accurate(got, F.linear(x, weight * scale))


def test_the_int8_layer_keeps_small_scales_through_a_cast():
    linear = torch.nn.Linear(32, 16, bias=False, device=DEVICE)
    linear.weight.data *= 1e-5
    layer, x = flag_gems.modules.GemsInt8Linear(linear).half(), Tensors()(2, 3, 32, scale=1e3)
    assert layer.weight.dtype == torch.int8
    assert (layer(x.half()) - linear(x)).norm() < 0.01 * linear(x).norm()


@needs_fp8
@pytest.mark.parametrize(
    ("scaling", "tokens", "weights"), [("tensor",) * 3, ("row",) * 3, ("block", "group", "block")]
)
def test_fp8_linear_is_three_products_of_quantised_operands(scaling, tokens, weights):
    def rounded(x, dtype, scaling):
        q, scale = ops.quantize_reference(x, dtype, scaling)
        return q.cpu().float().double() * spread(scale, scaling, x.shape)

    r = Tensors(torch.bfloat16)
    x, weight, bias, grad = r(2, 70, 136, grad=True), r(130, 136, grad=True), r(130, grad=True), r(140, 130)
    with running_as() as witness:
        out = flag_gems.fp8_linear(x, weight, bias, scaling)
        grads = torch.autograd.grad(out, (x, weight, bias), grad.view(out.shape))
    assert witness.kernels.count("gemm") == 3
    x = x.flatten(0, 1)
    wanted = (
        rounded(x, E4M3, tokens) @ rounded(weight, E4M3, weights).T + bias.cpu(),
        rounded(grad, E5M2, tokens) @ rounded(weight.T, E4M3, weights).T,
        rounded(grad.T, E5M2, tokens) @ rounded(x.T, E4M3, tokens).T,
        grad.cpu().double().sum(0),
    )
    for ours, theirs in zip((out, *grads), wanted, strict=True):
        assert_accurate(ours.reshape(theirs.shape), theirs)


@needs_fp8
def test_the_fp8_layer_learns_a_linear_map_under_autocast():
    r, linear = Tensors(), torch.nn.Linear(16, 8, device=DEVICE)
    layer = flag_gems.modules.GemsFP8Linear.from_linear(linear)
    assert layer.weight is linear.weight and list(layer.state_dict()) == ["weight", "bias"]
    x, optimizer, losses = r(128, 16), torch.optim.SGD(linear.parameters(), lr=2), []
    y = x @ r(16, 8) + r(8)
    for _ in range(10):
        with torch.autocast(DEVICE, torch.bfloat16):
            losses.append(F.mse_loss(layer(x), y))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 100
    assert flag_gems.stats()["quantized_mm"].triton == 20


@needs_fp8
def test_fp8_linear_compiles_whole():
    r = Tensors()
    inputs = r(2, 5, 16, grad=True), r(8, 16, grad=True), r(8, grad=True)
    wanted = with_gradients(flag_gems.fp8_linear, *inputs)
    got = with_gradients(torch.compile(flag_gems.fp8_linear, backend="aot_eager", fullgraph=True), *inputs)
    torch.testing.assert_close(got, wanted)
    assert flag_gems.stats()["quantized_mm"].triton == 6


@interpreter_only
def test_a_chip_without_fp8_is_an_error_from_our_functions_and_a_decline_under_aten():
    args, wanted = operands(16, 32, 16, ("tensor", "tensor"))
    x = Tensors()(4, 4)
    with running_as("sm_80", ops=ATEN_OPS, strict=False) as witness:
        for call in (
            lambda: flag_gems.quantize(x),
            lambda: flag_gems.quantized_mm(*args),
            lambda: flag_gems.fp8_linear(x, x),
        ):
            with pytest.raises(RuntimeError, match="sm_80 has no float8_e4m3fn"):
                call()
        assert_accurate(torch._scaled_mm(*args, out_dtype=torch.bfloat16), wanted)
    assert not witness.launches and "sm_80 has no float8_e4m3fn" in flag_gems.stats()["scaled_mm"].reasons


def test_bad_input_names_its_cause():
    (a, b, left, right), _ = operands(4, 8, 6, ("row", "row"), (torch.int8,) * 2)
    x = Tensors()(4, 8)
    for call, error, message in (
        (lambda: flag_gems.quantize(x[0]), ValueError, "must be a matrix"),
        (lambda: flag_gems.quantize(x, torch.half), ValueError, "dtype is torch.float16"),
        (lambda: flag_gems.quantize(x, scaling="column"), ValueError, "scaling is 'column'"),
        (lambda: flag_gems.quantized_mm(a, b, right, left), RuntimeError, "scales' shapes"),
        (lambda: flag_gems.quantized_mm(a, a, left, right), RuntimeError, "do not multiply"),
        (lambda: flag_gems.quantized_mm(a, b, left.half(), right), RuntimeError, "must be float32"),
        (
            lambda: flag_gems.quantized_mm(a, b, left.clone().requires_grad_(), right),
            RuntimeError,
            "no gradient",
        ),
        (lambda: flag_gems.int8_linear(x, x, left), RuntimeError, "matrix of int8"),
        (lambda: flag_gems.fp8_linear(x, x.T), ValueError, "outputs, inputs"),
    ):
        with pytest.raises(error, match=message):
            call()


@interpreter_only
@pytest.mark.slow
@pytest.mark.parametrize(("name", "instruction"), [("scaled_mm", "QGMMA"), ("int_mm", "IGMMA")])
def test_hopper_multiplies_bytes_on_its_matrix_units(name, instruction):
    target = named_target("sm_90")
    for case in OPS[name].cases(torch.bfloat16):
        inspection = inspect_launch(
            make_plan(OPS[name], case.args, {}, Conditions(target)).launches[0], target
        )
        assert not inspection.findings and list(inspection.code.matrix) == [instruction]


def test_many_rows_widen_an_int8_weight_once_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(matmul_ops, "_MOST_WIDENED_BYTES", 256 * 32 * 2)
    r = Tensors(torch.bfloat16)
    x, bias, (weight, scale) = (
        r(512, 32),
        r(264),
        ops.quantize_reference(uneven(r, 264, 32), torch.int8, "row"),
    )
    with running_as("sm_90", block_m=256, block_n=128, stages=2) as witness:
        got = flag_gems.int8_linear(x, weight, scale, bias)
    assert_accurate(got, F.linear(*exact(x, dequantize(weight, scale), bias)))
    assert witness.kernels == ["map_same", "gemm"] * 2
