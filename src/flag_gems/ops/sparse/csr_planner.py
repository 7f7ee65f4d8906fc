"""A CSR matrix, given as its three tensors and its number of columns, times a vector or a matrix."""

from typing import Any

import torch

from flag_gems.ops.layout.planner import contiguous, with_contiguous_rows
from flag_gems.ops.sort.tiles import search_block
from flag_gems.ops.sparse import cases, csr_kernels, csr_tiles, reference
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS, ceil_div, power_of_two
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar, fits
from flag_gems.runtime.specs import ScalarSpec, TensorSpec, equals


@declare("csr_mm", runtime_scalars=("beta", "alpha"), reference=reference.csr_mm, cases=cases.csr_mm)
def csr_mm(
    ctx: Context,
    values: TensorSpec,
    starts: TensorSpec,
    columns: TensorSpec,
    depth: int,
    dense: TensorSpec,
    bias: TensorSpec | None = None,
    beta: Scalar = 1,
    alpha: Scalar = 1,
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, values, dense, bias)
    ctx.require_dtypes((torch.int32, torch.int64), starts, columns)
    require(all(x is None or x.dtype == values.dtype for x in (dense, bias)), "dtypes differ")
    require(starts.ndim == values.ndim == 1, "the sparse tensor has batch or dense dimensions")
    require(starts.numel and columns.shape == values.shape, "the sparse tensor is malformed")
    require(dense.ndim in (1, 2) and dense.shape[0] == depth, "shapes do not multiply")
    total = math_dtype(values.dtype)
    require(
        all(isinstance(x, ScalarSpec | int | float) for x in (alpha, beta)), "a factor is not a real number"
    )
    require(all(fits(x, total) for x in (alpha, beta)), "a factor overflows the dtype")
    require(not equals(alpha, 0), "alpha is 0, where PyTorch's kernels differ over NaN")
    rows, entries = starts.numel - 1, values.numel
    shape = (rows, *dense.shape[1:])
    require(bias is None or (bias.broadcasts_to(shape) and not bias.on_host), "the bias does not broadcast")

    out = ctx.empty(shape, values.dtype)
    if not out.numel:
        return out
    width = out.numel // rows
    bias = None if bias is None or equals(beta, 0) else _as_matrix(bias.expand(shape))
    # Each entry reads a whole row of `dense`.
    dense = with_contiguous_rows(ctx, _as_matrix(dense))
    default = csr_tiles.default_variant(rows, depth, width, entries, ctx.target)
    sizes = f"m{power_of_two(rows)} n{power_of_two(width)} row{power_of_two(ceil_div(entries, rows))}"
    bits = f"{values.dtype.itemsize * 8}bit index{columns.dtype.itemsize * 8}"
    tile = ctx.choose(f"{bits} {sizes}", default, lambda: csr_tiles.candidates(default))
    ctx.flops += 2 * entries * width
    ctx.weakness = "not measured against the vendor's sparse library"

    chunks, blocks = entries // tile.chunk, ceil_div(width, tile.cols)
    partials = ctx.empty((chunks, width), total) if min(entries, depth) >= 2 * tile.chunk else None
    shared: dict[str, Any] = {
        "checks_indices": True,
        "starts": contiguous(ctx, starts),
        "columns": contiguous(ctx, columns),
        "values": contiguous(ctx, values),
        **strided("dense", dense, "row", "col"),
        "partials": partials,
        "rows": rows,
        "depth": depth,
        "width": width,
        "entries": entries,
        "shift": tile.chunk.bit_length() - 1,
        "SUM": triton_dtype(total),
        "ROWS": tile.rows,
        "LANES": tile.lanes,
        "COLS": tile.cols,
        "INDEX": ctx.index_type(starts, values, dense, bias, partials, out),
    }
    if partials:
        marks, block = ctx.empty((chunks,), torch.int8), search_block(chunks, ctx.target)
        search: dict[str, Any] = {"marks": marks, "probes": rows.bit_length(), "BLOCK": block}
        ctx.launch(csr_kernels.mark_chunks, ceil_div(chunks, block), **shared, **search)
        ctx.launch(csr_kernels.sum_chunks, ceil_div(chunks, tile.rows) * blocks, **shared, marks=marks)
    ctx.launch(
        csr_kernels.sum_rows,
        ceil_div(rows, tile.rows) * blocks,
        **shared,
        **strided("bias", bias, "row", "col"),
        out=out,
        alpha=None if equals(alpha, 1) else ctx.number(alpha, total),
        beta=bias and ctx.number(beta, total),
    )
    return out


def _as_matrix(x: TensorSpec) -> TensorSpec:
    return x if x.ndim == 2 else x.unsqueeze(1)
