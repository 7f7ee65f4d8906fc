import random

import pytest
import torch
import triton.language as tl

from flag_gems.runtime.specs import DescriptorSpec
from tests.harness import (
    DEVICE,
    DTYPES,
    Tensors,
    assert_accurate,
    check,
    every_form,
    exact,
    interpreter_only,
    running_as,
)

OPS = ("grouped_mm",)
FORMS = ("rows", "columns", "depth")


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def operands(r, divided, groups, length, m=16, n=24, k=32, transposed=(False, False), grad=False):
    shapes = {
        "rows": ((length, k), (groups, k, n)),
        "columns": ((groups, m, k), (k, length)),
        "depth": ((m, length), (length, n)),
        "batch": ((groups, m, k), (groups, k, n)),
    }[divided]
    return [
        (r(*shape[:-2], shape[-1], shape[-2]).mT if turned else r(*shape)).requires_grad_(grad)
        for shape, turned in zip(shapes, transposed, strict=True)
    ]


def by_slices(a, b, offs):
    if offs is None:
        return a @ b
    parts = list(map(slice, [0, *offs.tolist()], offs.tolist()))
    if a.ndim == b.ndim:
        return torch.stack([a[:, part] @ b[part] for part in parts])
    if a.ndim == 2:
        return torch.cat([a[part] @ matrix for part, matrix in zip(parts, b, strict=True)])
    return by_slices(b.mT, a.mT, offs).mT


def grouped(a, b, offs):
    return torch._grouped_mm(a, b, offs)


@pytest.mark.parametrize("seed", range(16))
def test_random_groups_are_accurate_with_gradients(seed):
    pick, divided = random.Random(seed), (*FORMS, "batch")[seed % 4]
    groups, length = pick.randint(1, 5), 8 * pick.randint(1, 20)
    ends = [*sorted(pick.choice([0, 1, 16, 37, 64, 200]) % length for _ in range(groups - 1)), length]
    sizes = [8 * pick.randint(1, 9) for _ in range(3)]
    turned = (pick.random() < 0.5, pick.random() < 0.5)
    a, b = operands(Tensors(pick.choice(DTYPES), seed), divided, groups, length, *sizes, turned, grad=True)
    offs, form = None if divided == "batch" else offsets(*ends), pick.choice([None, "sm_90", "sm_80"])
    ran = check(grouped, a, b, offs, reference=by_slices, form=form, ops=OPS, splits=1)
    expected = (
        ["gemm"] * 3
        if offs is None
        else [*["check_offsets"] * 3, "gemm_depth_groups", *["gemm_row_groups"] * 2]
    )
    assert sorted(ran.kernels) == expected


@pytest.mark.parametrize(("persistent", "kernel"), [(True, "gemm_listed_tiles"), (False, "gemm_row_groups")])
def test_long_groups_load_through_the_copy_engine_and_ignore_their_neighbours(persistent, kernel):
    a, b = operands(Tensors(torch.bfloat16), "rows", 3, 330, k=72, transposed=(False, True))
    a[131], offs = torch.nan, offsets(131, 131, 304)
    with running_as("sm_90", ops=OPS, limits={"processors": 2}, wide=True, persistent=persistent) as ran:
        got = grouped(a, b, offs)
    arguments = ran.launches[-1].arguments
    assert (ran.kernels[-1], arguments["B_ACCESS"], arguments["INDEX"]) == (
        kernel,
        "tma_transposed",
        tl.int64,
    )
    assert isinstance(arguments["a"], DescriptorSpec) and (ran.launches[-1].programs == 2) == persistent
    torch.testing.assert_close(got[:304], by_slices(a, b, offs), equal_nan=True)
    assert not got[304:].any()


def test_the_weights_gradient_loads_through_the_copy_engine_and_ignores_its_neighbours():
    a, b = operands(Tensors(torch.bfloat16), "depth", 4, 304, m=144, n=80, transposed=(True, False))
    a[:, 131], b[131], offs = torch.nan, torch.inf, offsets(131, 132, 132, 304)
    with running_as("sm_90", ops=OPS, limits={"processors": 3}) as ran:
        got = grouped(a, b, offs)
    launch = ran.launches[-1]
    assert (launch.arguments["A_ACCESS"], launch.arguments["B_ACCESS"]) == ("ragged_transposed", "ragged")
    assert launch.programs == 3 < launch.arguments["units"]
    wanted = by_slices(*exact(a, b, offs))
    assert_accurate(got[[0, 3]], wanted[[0, 3]])
    assert got[1].isnan().all() and not got[2].any()


def test_more_groups_than_one_search_step_are_found():
    a, b = operands(Tensors(), "rows", 131, 12, n=4, k=4)
    offs = offsets(*[3] * 127, 5, 6, 6, 12)
    assert check(grouped, a, b, offs, reference=by_slices, ops=OPS).kernels[1:] == ["gemm_row_groups"]


@pytest.mark.parametrize("divided", [*FORMS, "batch"])
def test_the_result_has_atens_padded_strides(divided):
    a, b = operands(Tensors(torch.bfloat16), divided, 2, 16, transposed=(False, True))
    b, offs = b[..., :13], None if divided == "batch" else offsets(8, 13 if divided == "columns" else 16)
    with running_as(ops=OPS) as ran:
        got = grouped(a, b, offs)
    assert ran.launches and got.stride(-2) == 16
    torch.testing.assert_close(got, grouped(a, b, offs), check_stride=True)


def test_rows_after_the_last_group_are_zero():
    a, b = operands(Tensors(), "rows", 2, 70)
    with running_as("sm_80", ops=OPS):
        got = grouped(a, b, offsets(3, 9))
    torch.testing.assert_close(got[:9], by_slices(a, b, offsets(3, 9)))
    assert not got[9:].any()


@every_form
@pytest.mark.parametrize("divided", FORMS)
@interpreter_only
def test_offsets_that_fall_or_pass_the_end_are_an_error(form, divided):
    a, b = operands(Tensors(torch.float16), divided, 3, 200)
    for ends in ((200, 8, 200), (-8, 8, 200), (8, 16, 208)):
        with running_as(form, ops=OPS), pytest.raises(IndexError, match="offs must rise"):
            grouped(a, b, offsets(*ends))
