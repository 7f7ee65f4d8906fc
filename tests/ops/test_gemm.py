import itertools
import random

import pytest
import torch
import triton
import triton.language as tl

import flag_gems
from flag_gems.backends import named_target
from flag_gems.ops.gemm import ops
from flag_gems.runtime import calls
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.registry import OPS
from flag_gems.runtime.specs import DescriptorSpec, TensorSpec
from flag_gems.templates import gemm
from tests.harness import (
    DEVICE,
    DTYPES,
    Tensors,
    assert_accurate,
    check,
    every_dtype,
    every_form,
    exact,
    interpreter_only,
    running_as,
)

SMALL_TILE = {"block_m": 64, "block_n": 64, "block_k": 32, "warps": 4, "stages": 2}


def matrix(tensors, rows, cols, layout, *batch, grad=False):
    if layout == "t":
        return tensors(*batch, cols, rows).mT.requires_grad_(grad)
    if layout == "s":
        return tensors(*batch, 2 * rows, 3 * cols + 1)[..., ::2, 1::3].requires_grad_(grad)
    return tensors(*batch, rows, cols, grad=grad)


def uses_descriptors(launch):
    return isinstance(launch.arguments["a"], DescriptorSpec)


@every_dtype
@every_form
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_each_layout_is_accurate_with_gradients(dtype, form, layout):
    r = Tensors(dtype)
    a, b = matrix(r, 136, 72, layout[0], grad=True), matrix(r, 72, 264, layout[1], grad=True)
    ran = check(torch.mm, a, b, form=form, **({"tma": True, "persistent": True} if form == "sm_90" else {}))
    assert ran.kernels == ["gemm"] * 3
    assert [uses_descriptors(launch) for launch in ran.launches] == [form == "sm_90"] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(
    ("forced", "shown"),
    [
        ({"tma": False, "persistent": False}, {"SCHEDULE": "single", "C_ACCESS": "pointers"}),
        ({"tma": False, "persistent": True}, {"SCHEDULE": "looped"}),
        ({"tma": False, "wide": True}, {"INDEX": tl.int64}),
        ({"tma": False, "splits": 3}, {"splits": 3}),
        ({"tma": True, "persistent": False}, {"SCHEDULE": "single", "C_ACCESS": "tma"}),
        ({"tma": True, "persistent": True, "group": 2}, {"SCHEDULE": "pipelined", "GROUP": 2}),
        ({"tma": True, "halve_store": True}, {"C_ACCESS": "tma_halves"}),
        ({"tma": True, "splits": 3}, {"splits": 3, "A_ACCESS": "tma", "C_ACCESS": "pointers"}),
    ],
    ids=lambda value: "-".join(f"{key}={item}" for key, item in value.items()),
)
def test_each_variant_is_accurate(dtype, forced, shown):
    r = Tensors(dtype)
    bias, a, b = r(2, 1, 72), r(2, 136, 104), matrix(r, 104, 72, "t", 2)
    form = "sm_90" if forced["tma"] else "sm_80"
    scaled = lambda *x: torch.baddbmm(*x, beta=0.5, alpha=-1.5)  # noqa: E731
    ran = check(
        scaled, bias, a, b, form=form, limits={"processors": 5}, **{"splits": 1, **SMALL_TILE, **forced}
    )
    assert shown.items() <= ran.launches[0].arguments.items()
    assert ran.kernels == (["gemm", "add_splits"] if "splits" in forced else ["gemm"])


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_strides_are_accurate(seed):
    pick = random.Random(seed)
    r = Tensors(pick.choice(DTYPES), seed)
    m, n, k = (pick.choice([1, 2, 15, 16, 17, 64, 65, 80, 130]) for _ in range(3))
    batch = pick.choice([(), (1,), (3,)])
    a, b = matrix(r, m, k, pick.choice("nts"), *batch, grad=True), matrix(r, k, n, pick.choice("nts"), *batch)
    bias = r(*pick.choice([(), (n,), (m, 1), (m, n), (*batch, 1, n)]), grad=True)
    form = pick.choice(["sm_90", "sm_80", "sm_89", "ascend910b"])
    ran = check(torch.baddbmm if batch else torch.addmm, bias, a, b, form=form)
    assert ran.kernels.count("gemm") == 2


@every_form
def test_broadcast_operands_are_not_copied(form):
    r = Tensors(torch.float16)
    ran = check(torch.bmm, r(3, 80, 32), r(1, 32, 48).expand(3, -1, -1), form=form)
    assert [uses_descriptors(launch) for launch in ran.launches] == [form == "sm_90"]
    assert check(torch.mm, r(1, 32).expand(80, -1), r(32, 1).expand(-1, 48), form=form).kernels == ["gemm"]


def test_misaligned_operands_avoid_the_copy_engine():
    r = Tensors(torch.bfloat16)
    ran = check(torch.mm, r(80 * 32 + 1)[1:].view(80, 32), r(32, 48), form="sm_90")
    assert not uses_descriptors(ran.launches[0])


def test_an_odd_width_still_loads_through_the_copy_engine():
    r = Tensors(torch.bfloat16)
    (launch,) = check(torch.mm, r(80, 32), r(51, 32).T, form="sm_90").launches
    assert uses_descriptors(launch)
    assert launch.arguments["C_ACCESS"] == "pointers"


def test_rows_that_end_inside_a_16_byte_unit_are_not_stored_through_the_copy_engine():
    r = Tensors(torch.bfloat16)
    with running_as("sm_90") as ran:
        torch.mm(r(80, 32), r(51, 32).T, out=r(80, 64)[:, :51])
    assert ran.launches[0].arguments["C_ACCESS"] == "pointers"


@every_form
@pytest.mark.parametrize("shape", [(0, 4, 5), (3, 0, 5), (80, 0, 80), (3, 4, 0)])
def test_empty_dimensions_give_pytorchs_result(form, shape):
    (m, k, n), r = shape, Tensors()
    check(torch.addmm, r(n, grad=True), r(m, k, grad=True), r(k, n, grad=True), form=form)
    assert flag_gems.stats()["addmm"].triton == 1


@every_form
@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm"])
@pytest.mark.parametrize("kind", ["empty", "dense", "transposed", "slice"])
def test_out_is_filled_and_returned(form, name, kind):
    r = Tensors(torch.float16)
    batch = (2,) if name.startswith("b") else ()
    args = [r(24)] * ("add" in name) + [r(*batch, 72, 16), r(*batch, 16, 24)]
    parent = r(*batch, 72, 40)
    before = parent.clone()
    out = {
        "empty": r(0),
        "dense": r(*batch, 72, 24),
        "transposed": r(*batch, 24, 72).mT,
        "slice": parent[..., 8:32],
    }[kind]
    with running_as(form) as ran:
        assert getattr(torch, name)(*args, out=out) is out
    assert ran.kernels == ["gemm"]
    assert_accurate(out, getattr(torch, name)(*exact(*args)))
    assert torch.equal(parent[..., :8], before[..., :8]) and torch.equal(parent[..., 32:], before[..., 32:])


@pytest.mark.parametrize("splits", [1, 2])
def test_out_may_be_the_bias(splits):
    r = Tensors()
    c, a, b = r(20, 24), r(20, 40), r(40, 24)
    wanted = torch.addmm(*exact(c, a, b), beta=2)
    with running_as("sm_80", splits=splits):
        torch.addmm(c, a, b, beta=2, out=c)
    assert_accurate(c, wanted)


def test_out_that_overlaps_an_operand_is_left_to_pytorch():
    r = Tensors()
    packed, b = r(16, 32), r(16, 16)
    with running_as() as ran:
        torch.mm(packed[:, :16], b, out=packed[:, 16:])
        with pytest.raises(flag_gems.FallbackError, match="overlaps another argument"):
            torch.mm(packed[:, :16], b, out=packed[:, 8:24])
    assert ran.kernels == ["gemm"]


def test_beta_zero_never_reads_the_bias():
    r = Tensors()
    a, b = r(5, 7), r(7, 3)
    with running_as():
        got = torch.addmm(torch.full((5, 3), torch.nan, device=DEVICE), a, b, beta=0)
    assert_accurate(got, torch.mm(*exact(a, b)))


def test_nan_and_infinity_stay_in_their_rows():
    r = Tensors()
    a, b = r(5, 19), r(19, 3)
    a[1, 2], a[3, 18] = torch.nan, torch.inf
    with running_as("sm_80"):
        got = a @ b
    torch.testing.assert_close(got, a @ b, equal_nan=True)


def test_fp32_follows_torchs_tf32_setting(request):
    a = torch.full((32, 32), 1 + 2**-13, device=DEVICE)
    with running_as("sm_80"):
        assert torch.equal(a @ torch.eye(32, device=DEVICE), a)
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.backends.cuda.matmul.allow_tf32 = True
        assert torch.equal(a @ torch.eye(32, device=DEVICE), torch.ones_like(a))


def test_a_grid_past_the_chips_limit_is_looped_over():
    r = Tensors(torch.float16)
    ran = check(
        torch.mm, r(130, 64), r(64, 130), form="sm_80", limits={"max_programs": 4}, splits=2, **SMALL_TILE
    )
    assert max(launch.programs for launch in ran.launches) == 4


def test_offsets_past_two_to_the_31_are_reached():
    stride = 2**30 + 16
    storage = torch.empty(
        2 * stride + 16, dtype=torch.float16, device=DEVICE
    )  # Only three pages are touched.
    a, r = storage.as_strided((3, 16), (stride, 1)), Tensors(torch.float16)
    a.copy_(r(3, 16))
    (launch,) = check(torch.mm, a, r(16, 8), form="sm_80").launches
    assert launch.arguments["INDEX"] == tl.int64


@triton.jit
def relu_by_column(
    acc, batch, row, col, m, n, extra, extra_batch, extra_row, extra_col, alpha, beta, INDEX: tl.constexpr
):
    return tl.maximum(acc, 0.0) + (col + tl.arange(0, acc.shape[1]))[None, :]


@pytest.mark.parametrize(("form", "splits"), list(itertools.product(["sm_90", "sm_80"], [1, 2])))
def test_the_epilogue_can_be_replaced(form, splits):
    @declare("custom_gemm", reference=torch.bmm)
    def custom(ctx, a, b):
        out = ctx.empty((*a.shape[:2], b.shape[2]), a.dtype)
        gemm.multiply(ctx, a, b, out, gemm.Epilogue(relu_by_column))
        return out

    del OPS[custom.name]
    r = Tensors(torch.float16)
    plain = lambda a, b: (a @ b).relu() + torch.arange(72)  # noqa: E731
    run = lambda a, b: calls.run(custom, a, b)  # noqa: E731
    check(run, r(1, 80, 64), r(1, 64, 72), reference=plain, form=form, splits=splits, **SMALL_TILE)


def hopper_variant(m, n, k):
    a, b = TensorSpec.dense((m, k), torch.bfloat16), TensorSpec.dense((k, n), torch.bfloat16)
    return make_plan(ops.mm_op, (a, b), {}, Conditions(named_target("sm_90"))).choice.variant


def test_a_large_matmul_takes_the_persistent_tma_loop():
    variant = hopper_variant(8192, 8192, 8192)
    assert (variant.block_m, variant.block_n, variant.tma, variant.persistent) == (128, 256, True, True)


def test_a_smaller_tile_avoids_a_nearly_empty_last_wave():
    assert hopper_variant(128 * 12, 256 * 11, 4096).block_n == 256  # 132 tiles: one full wave.
    assert hopper_variant(128 * 13, 256 * 11, 4096).block_n == 128  # 143 would take two.


def test_k_is_split_for_few_rows_and_for_long_k():
    assert hopper_variant(1, 1024, 4096).splits > 1
    assert hopper_variant(256, 256, 65536).splits > 1
    assert hopper_variant(1, 14336, 4096).splits == 1


@pytest.mark.parametrize(("form", "splits"), [(None, 1), ("sm_90", 1), ("sm_90", 2)])
def test_fp64_and_its_factors_keep_all_their_bits(form, splits):
    r = Tensors(torch.float64)
    scaled = lambda *x: torch.addmm(*x, beta=0.1, alpha=1 / 3)  # noqa: E731
    ran = check(scaled, r(35) / 3, r(40, 9) / 3, r(35, 9).T / 3, form=form, splits=splits, roundings=4)
    assert ran.launches[0].arguments["PRECISION"] == "fp64"


@interpreter_only
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integers_wrap_as_pytorchs_do(dtype):
    c, a, b = ((torch.arange(25).view(5, 5) * step).to(dtype) for step in (3, 2**31 + 77, 2**29 + 201))
    with running_as() as ran:
        got = torch.addmm(c, a, b.T, beta=2, alpha=3)
    assert ran.kernels == ["gemm"]
    assert torch.equal(got, torch.addmm(c, a, b.T, beta=2, alpha=3))


@every_form
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm"])
def test_out_dtype_gives_the_unrounded_sums(form, name):
    r, batch = Tensors(torch.bfloat16), (2,) * (name == "bmm")
    args = [r(24, dtype=torch.float32)] * (name == "addmm") + [r(*batch, 72, 16), r(*batch, 16, 24)]
    function, out = getattr(torch, name), r(0, dtype=torch.float32)
    with running_as(form) as ran:
        results = function(*args, torch.float32), function(*args, torch.float32, out=out)
        with pytest.raises(flag_gems.FallbackError, match="can only widen"):
            function(*args, torch.float16)
    assert ran.kernels == ["gemm"] * 2 and results[1] is out
    for got in results:
        assert got.dtype == torch.float32
        assert_accurate(got, function(*exact(*args)))


def test_addmm_in_place_is_one_launch_and_does_not_broadcast_self():
    r = Tensors()
    c, a, b = r(24, 20).T, r(20, 40), r(40, 24)
    wanted = torch.addmm(*exact(c, a, b), beta=2)
    with running_as(strict=False) as ran:
        assert c.addmm_(a, b, beta=2) is c
        with pytest.raises(RuntimeError):
            r(24).addmm_(a, b)
    assert ran.kernels == ["gemm"]
    assert_accurate(c, wanted)


@every_form
@pytest.mark.parametrize("layouts", ["nn", "nt", "tn", "st"])
def test_unaligned_operands_can_be_repacked(form, layouts):
    r = Tensors(torch.bfloat16)
    a, b = matrix(r, 197, 35, layouts[0], 2), matrix(r, 35, 83, layouts[1], 2)
    ran = check(torch.bmm, a, b, form=form, repacks=True, tma=form == "sm_90", splits=1, **SMALL_TILE)
    assert ran.kernels == ["pad_rows", "pad_rows", "gemm"]
    assert uses_descriptors(ran.launches[-1]) == (form == "sm_90")


def test_gpt2s_odd_vocabulary_keeps_the_large_tile():
    variant = hopper_variant(8192, 768, 50257)
    assert (variant.repacks, variant.tma, variant.block_m) == (True, True, 128)


@every_dtype
@pytest.mark.parametrize(("m", "k", "n"), [(4, 4, 4), (3, 3, 1), (1, 8, 5)])
def test_a_program_takes_many_tiny_matmuls(dtype, m, k, n):
    r = Tensors(dtype)
    inputs = r(m, n), matrix(r, m, k, "t", 1100, grad=True), r(1100, k, n, grad=True)
    ran = check(lambda *operands: torch.baddbmm(*operands, alpha=0.5, beta=2), *inputs, form="sm_90")
    assert ran.kernels == ["tiny_matmuls"] * 3 and ran.launches[0].programs <= 9


@pytest.mark.parametrize(("form", "splits", "at_once"), [("sm_90", 8, 8), ("sm_80", 11, 16), ("sm_80", 6, 1)])
def test_many_parts_of_k_are_loaded_at_once(form, splits, at_once):
    r = Tensors(torch.bfloat16)
    witness = check(torch.baddbmm, r(2, 1, 20), r(2, 18, 1400), r(2, 1400, 20), form=form, splits=splits)
    assert witness.launches[-1].arguments["AT_ONCE"] == at_once
