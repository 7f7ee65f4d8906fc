"""`_grouped_mm`: a matmul for each group, whose sizes only the device knows."""

from dataclasses import replace
from typing import Any

import torch

from flag_gems.ops.gemm import kernels, workloads
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import ALIGNMENT, RAGGED_ROWS, TensorSpec, dense_strides
from flag_gems.templates import gemm_tiles
from flag_gems.templates.gemm import (
    Epilogue,
    Variation,
    describe_problem,
    has_whole_lines,
    multiply,
    operand,
    result,
    varied,
)
from flag_gems.templates.sizes import FLOATS, ceil_div, power_of_two

_CHECKED_OFFSETS = 256
_LISTED_PAIRS = 4096
"""Of a row tile and a group, in one program of `list_row_tiles`."""
_COLUMNS_THAT_REPAY_A_COPY = 4096
"""On an H100, gathering cost 10 to 20% of a matmul. At this width, a copy of the rows costs about 5%."""


@declare("grouped_mm", aten=("_grouped_mm",), cases=workloads.grouped_mm)
def grouped_mm(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    offs: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    out_dtype: torch.dtype | None = None,
) -> TensorSpec:
    ctx.require_dtypes(FLOATS, a, b)
    require(a.dtype == b.dtype and out_dtype in (None, a.dtype), "dtypes differ")
    require(bias is None, "a bias is given")
    require(a.ndim in (2, 3) and b.ndim in (2, 3), "operands must have 2 or 3 dimensions")
    require(a.shape[-1] == b.shape[-2], "shapes do not multiply")
    require(all(_has_aligned_lines(ctx, x) for x in (a, b)), "rows or columns are not aligned to 16 bytes")
    require((offs is None) == (a.ndim == b.ndim == 3), "offsets go with an operand of 2 dimensions")
    require(offs is None or (offs.ndim, offs.dtype) == (1, torch.int32), "offsets must be a vector of int32")
    groups = (offs or a).shape[0]
    require(all(x.ndim == 2 or x.shape[0] == groups for x in (a, b)), "the numbers of groups differ")

    m, n = a.shape[-2], b.shape[-1]
    out = _padded(ctx, (groups, m, n) if a.ndim == b.ndim else (m, n), a.dtype)
    if offs is None:
        multiply(ctx, a, b, out, Epilogue())
    elif out.numel:
        require(max(*a.shape, n, out.numel // 256) < INT32_LIMIT, "a dimension is too long")
        ctx.flops += 2 * m * n * a.shape[-1]
        _check_on_device(ctx, offs, a.shape[-1] if a.ndim == b.ndim else m if a.ndim == 2 else n)
        if a.ndim == b.ndim:
            multiply_depth_groups(ctx, a, b, out, offs)
        elif a.ndim == 2:
            multiply_row_groups(ctx, a, b, out, offs)
        else:
            multiply_row_groups(ctx, b.transpose(0, 1), a.transpose(1, 2), out.transpose(0, 1), offs)
    return out


def _check_on_device(ctx: Context, offs: TensorSpec, length: int) -> None:
    ctx.launch(
        kernels.check_offsets,
        ceil_div(offs.numel, _CHECKED_OFFSETS),
        checks_indices=True,
        **strided("offsets", offs, "group"),
        groups=offs.numel,
        length=length,
        BLOCK=_CHECKED_OFFSETS,
    )


def _has_aligned_lines(ctx: Context, x: TensorSpec) -> bool:
    """What ATen asks of an operand."""
    (rows, cols), (down, across) = x.shape[-2:], x.strides[-2:]
    by_columns, by_rows = down == 1 and across >= max(rows, 1), across == 1 and down >= max(cols, 1)
    pitch = (across if by_columns else down) * x.dtype.itemsize
    return (by_columns or by_rows) and pitch % ALIGNMENT == 0 and (x.aligned or ctx.conditions.on_cpu)


def _padded(ctx: Context, shape: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    """ATen aligns each row, so that the result can be an operand. Its ROCm build does not."""
    unit = 1 if torch.version.hip else ALIGNMENT // dtype.itemsize
    return ctx.empty_strided(shape, dense_strides((*shape[:-1], ceil_div(shape[-1], unit) * unit)), dtype)


def multiply_row_groups(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    offs: TensorSpec,
    picks: TensorSpec | None = None,
    variant: gemm_tiles.GemmVariant | None = None,
) -> None:
    """c[rows of g] = a[rows of g] @ b[g], where `offs` holds their ends. `picks` gathers a's rows."""
    variant = variant or row_variant(ctx, a, b, c, picks)
    if not variant.persistent:
        ctx.launch(kernels.gemm_row_groups, **row_arguments(ctx, variant, a, b, c, offs, picks))
        return
    ctx.launch(
        kernels.gemm_listed_tiles,
        **listed_arguments(ctx, variant, a, b, c, offs),
        **operand(ctx, "b", b, (variant.block_k, variant.block_n), tma=True),
    )


def listed_arguments(
    ctx: Context,
    variant: gemm_tiles.GemmVariant,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    offs: TensorSpec,
) -> dict[str, Any]:
    """Lists the groups' row tiles. Returns all but b of what a kernel that walks that list takes."""
    (groups, k, n), m = b.shape, c.shape[0]
    tiles_m = m // variant.block_m + groups
    shared = _common_arguments(ctx, variant, a, b, c, offs)
    shared.update(m=m, table=ctx.empty((1 + 3 * tiles_m,), torch.int32))
    height = _LISTED_PAIRS // power_of_two(groups, 32)
    ctx.launch(
        kernels.list_row_tiles,
        ceil_div(tiles_m, height),
        **{name: x for name, x in shared.items() if name not in ("warps", "stages")},
        tiles_m=tiles_m,
        TILES=height,
        GROUPS=_LISTED_PAIRS // height,
    )
    return {
        "programs": min(tiles_m * ceil_div(n, variant.block_n), ctx.target.processors),
        **shared,
        **operand(ctx, "a", a.unsqueeze(0), (variant.block_m, variant.block_k), tma=True),
        **strided("c", c, "row"),
        "c_rows": ctx.descriptor(c, (variant.block_m, variant.block_n), ragged=True),
        "n": n,
        "steps": ceil_div(k, variant.block_k),
    }


def row_variant(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    picks: TensorSpec | None,
    up: TensorSpec | None = None,
    may_copy: bool = False,
) -> gemm_tiles.GemmVariant:
    """`up` is a second b, laid out alike.

    A persistent variant cannot gather. One is offered with `picks` if the caller `may_copy` the rows first.
    """
    groups, m = b.shape[0], c.shape[0]
    problem = describe_problem(ctx, a.unsqueeze(0), b, c.unsqueeze(0), Epilogue())
    problem = replace(problem, batch=groups, m=ceil_div(m, max(groups, 1)))
    if up:
        problem = varied(problem, Variation("gated", up=up))
    if a.strides[1] != 1 or (picks and not problem.vectorised):  # A group may start anywhere in a line.
        problem = replace(problem, vectorised=False, describable=False)
    may_persist = 0 < groups <= _LISTED_PAIRS // 4 and has_whole_lines(c)
    if not picks:
        return _choose(ctx, "rows", problem, may_persist and not up)
    pays = problem.n * (1 + problem.gated) >= _COLUMNS_THAT_REPAY_A_COPY
    return _choose(ctx, "gathered rows", problem, may_persist and may_copy and problem.itemsize == 2, pays)


def row_arguments(
    ctx: Context,
    variant: gemm_tiles.GemmVariant,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    offs: TensorSpec,
    picks: TensorSpec | None,
    up: TensorSpec | None = None,
) -> dict[str, Any]:
    """What a kernel on `locate_group_tile`'s schedule takes."""
    (groups, k, n), m = b.shape, c.shape[0]
    tiles_m, steps = m // variant.block_m + groups + 1, ceil_div(k, variant.block_k)
    b_block, a_tma = (variant.block_k, variant.block_n), variant.tma and not picks
    return {
        "programs": tiles_m * ceil_div(n, variant.block_n),
        **operand(ctx, "a", a.unsqueeze(0), (variant.block_m, variant.block_k), a_tma),
        **operand(ctx, "b", b, b_block, variant.tma),
        "up": up and operand(ctx, "up", up, b_block, variant.tma)["up"],
        **strided("c", c, "row", "col"),
        **_common_arguments(ctx, variant, a, b, c, offs),
        "picks": picks,
        "m": m,
        "n": n,
        "k": k if not a_tma and steps * variant.block_k > k else None,
        "tiles_m": tiles_m,
        "steps": steps,
    }


def multiply_depth_groups(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    offs: TensorSpec,
    picks: TensorSpec | None = None,
) -> None:
    """c[g] = a[:, part g] @ b[part g]. `picks` gathers b's rows."""
    (groups, m, n), k = c.shape, a.shape[1]
    problem = describe_problem(ctx, a.unsqueeze(0), b.unsqueeze(0), c, Epilogue())
    by_rows = problem.layout == "tn"  # Else a group may start anywhere in a line.
    vectorised = problem.vectorised and by_rows
    described = problem.describable and by_rows and k <= RAGGED_ROWS and (vectorised or not picks)
    problem = replace(
        problem, batch=groups, k=ceil_div(k, groups), vectorised=vectorised, describable=described
    )
    variant = _choose(
        ctx, "gathered depth" if picks else "depth", problem, may_persist=not picks and has_whole_lines(c)
    )
    units = gemm_tiles.units(variant, problem)
    operands = {**strided("a", a, "row", "col"), **strided("b", b, "row", "col")}
    operands |= {"A_ACCESS": "pointers", "B_ACCESS": "gathered" if picks else "pointers"}
    if variant.tma:
        stored = ctx.descriptor(a.transpose(0, 1), (variant.block_k, variant.block_m), ragged=True)
        operands |= {"a": stored, "A_ACCESS": "ragged_transposed"}
    if variant.tma and not picks:
        operands |= {
            "b": ctx.descriptor(b, (variant.block_k, variant.block_n), ragged=True),
            "B_ACCESS": "ragged",
        }
    ctx.launch(
        kernels.gemm_depth_groups,
        min(units, ctx.target.processors) if variant.persistent else units,
        **operands,
        **result(ctx, c, variant, widens=False),
        units=units if variant.persistent else None,
        **_common_arguments(ctx, variant, a, b, c, offs),
        picks=picks,
        m=m,
        n=n,
        k=k,
    )


def _choose(
    ctx: Context, divided: str, problem: gemm_tiles.Problem, may_persist: bool, persists: bool | None = None
) -> gemm_tiles.GemmVariant:
    """The GEMM's tile for groups of even size. These schedules do not split k, and persist only with TMA.

    `persists` overrules the GEMM's default.
    """

    def simple(variant: gemm_tiles.GemmVariant) -> gemm_tiles.GemmVariant:
        persistent = variant.persistent and variant.tma and may_persist
        return replace(variant, splits=1, persistent=persistent, halve_store=False)

    problem = replace(problem, unsplit=True)
    default = gemm_tiles.default_variant(problem, ctx.target)
    variant = ctx.choose(
        f"{divided} {problem.shape_class}",
        simple(default if persists is None else replace(default, persistent=persists)),
        lambda: dict.fromkeys(map(simple, gemm_tiles.candidates(problem, ctx.target))),
    )
    require(problem.describable or not variant.tma, "TMA cannot address the operands")
    ctx.why_slower = gemm_tiles.why_slower(problem, ctx.target) or ctx.why_slower
    return simple(variant)  # A test may force one variant on both matmuls of an expert.


def _common_arguments(
    ctx: Context,
    variant: gemm_tiles.GemmVariant,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    offs: TensorSpec,
) -> dict[str, Any]:
    if a.dtype == torch.bfloat16 and ctx.target.descriptors and not variant.persistent:
        ctx.why_slower = "PyTorch has a persistent grouped kernel for bf16 on this chip"
    return {
        **strided("offsets", offs, "group"),
        "groups": offs.shape[0],
        "warps": variant.warps,
        "stages": variant.stages,
        "BLOCK_M": variant.block_m,
        "BLOCK_N": variant.block_n,
        "BLOCK_K": variant.block_k,
        "GROUP": variant.group,
        "PRECISION": ctx.dot_precision(a.dtype),
        "INDEX": ctx.index_type(a, b, c, offs),
    }
