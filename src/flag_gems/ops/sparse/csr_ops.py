"""A CSR matrix times a vector or a matrix."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from flag_gems.backends import Target
from flag_gems.ops.sparse import csr_kernels, workloads
from flag_gems.runtime import calls
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Adapter
from flag_gems.runtime.specs import Scalar, ScalarSpec, TensorSpec, equals, fits
from flag_gems.templates.mapping import contiguous, with_contiguous_rows
from flag_gems.templates.sizes import (
    ALL_FLOATS,
    ceil_div,
    math_dtype,
    power_of_two,
    search_block,
    triton_dtype,
)

# Tiles for a CSR matmul. They are reasoned from register counts, not measured.


@dataclass(frozen=True)
class CsrVariant:
    rows: int
    lanes: int
    """Entries of one row that are read at once."""
    cols: int
    chunk: int
    """A power of two, and at least `lanes`."""
    segmented: bool = False
    """For a vector: a program owns a chunk of entries, so rows of unequal length leave no lane idle."""


def default_variant(
    rows: int, depth: int, width: int, entries: int, itemsize: int, target: Target
) -> CsrVariant:
    # The longest row walks two chunks and then depth / chunk sums, which this about balances.
    chunk = power_of_two(math.isqrt(depth) // 2, 64, 1024)
    if target.sizes_tiles_per_call:
        cols = power_of_two(width, most=128)
        return CsrVariant(power_of_two(rows, most=max(target.max_block // 64 // cols, 1)), 64, cols, chunk)
    if target.has_vector_buffer:
        cols = power_of_two(width, most=64)
        return CsrVariant(max(16 // cols, 2), 8, cols, chunk)
    cols = power_of_two(width, most=128)
    lanes = power_of_two(ceil_div(entries, max(rows, 1)), 4, max(32 // cols, 4))
    if cols * itemsize >= 512:
        # One warp, whose threads all share the row's offsets.
        return CsrVariant(1, max(16 * target.warp_size // cols, lanes), cols, chunk)
    per_thread = 4 if cols < 8 else 16
    return CsrVariant(4 * target.warp_size * per_thread // (lanes * cols), lanes, cols, chunk)


def candidates(default: CsrVariant, may_segment: bool) -> Iterator[CsrVariant]:
    yield default
    for lanes in (default.lanes // 2, min(default.lanes * 2, 64)):
        yield replace(default, lanes=lanes, rows=ceil_div(default.rows * default.lanes, lanes))
    yield replace(default, rows=ceil_div(default.rows, 2))
    yield replace(default, chunk=max(default.chunk // 4, 64))
    for chunk in (512, 1024) if may_segment else ():
        yield replace(default, chunk=chunk, segmented=True)


# A CSR matrix, given as its three tensors and its number of columns, times a vector or a matrix.


def csr_mm_reference(
    values: Tensor,
    starts: Tensor,
    columns: Tensor,
    depth: int,
    dense: Tensor,
    bias: Tensor | None = None,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    rows = torch.repeat_interleave(starts.diff(), output_size=len(values))
    terms = dense[columns].to(math_dtype(dense.dtype)) * values.view(-1, *[1] * (dense.ndim - 1))
    total = alpha * terms.new_zeros(len(starts) - 1, *dense.shape[1:]).index_add(0, rows, terms)
    return (total if bias is None or beta == 0 else total.add(bias, alpha=beta)).to(dense.dtype)


def _attempt(dense_rank: int, *tensors: Tensor, weighs_speed: bool, **factors: Any) -> Tensor | None:
    """ATen's `mv`, `mm` or `addmm` of a sparse matrix, or None when PyTorch must compute it."""
    *bias, matrix, dense = tensors
    if matrix.layout != torch.sparse_csr or any(x.layout != torch.strided for x in (dense, *bias)):
        calls.fall_back(csr_mm, "not a CSR matrix times a dense one")
    elif dense.ndim != dense_rank:
        calls.fall_back(csr_mm, "shapes do not multiply")
    else:
        parts = matrix.values(), matrix.crow_indices(), matrix.col_indices(), matrix.shape[-1]
        if prepared := calls.prepare(csr_mm, (*parts, dense, *bias), factors, weighs_speed):
            program, slots = prepared
            return program(slots)
    return None


_DENSE_RANKS = {"mv": 1, "mm": 2, "addmm": 2}


@declare(
    "csr_mm",
    runtime_scalars=("beta", "alpha"),
    reference=csr_mm_reference,
    cases=workloads.csr_mm,
    adapter=Adapter(
        {name: functools.partial(_attempt, rank) for name, rank in _DENSE_RANKS.items()}, "SparseCsr"
    ),
)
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
    default = default_variant(rows, depth, width, entries, values.dtype.itemsize, ctx.target)
    sizes = f"m{power_of_two(rows)} n{power_of_two(width)} row{power_of_two(ceil_div(entries, rows))}"
    bits = f"{values.dtype.itemsize * 8}bit index{columns.dtype.itemsize * 8}"
    may_segment = width == 1 and entries > 0 and ctx.target.has_threads
    tile = ctx.choose(f"{bits} {sizes}", default, lambda: candidates(default, may_segment))
    ctx.flops += 2 * entries * width
    ctx.why_slower = "the vendor's sparse library is expected to be faster"

    arguments: dict[str, Any] = {
        "checks_indices": True,
        "starts": contiguous(ctx, starts),
        "columns": contiguous(ctx, columns),
        "values": contiguous(ctx, values),
        **strided("dense", dense, "row", "col"),
        **strided("bias", bias, "row", "col"),
        "out": out,
        "alpha": None if equals(alpha, 1) else ctx.number(alpha, total),
        "beta": bias and ctx.number(beta, total),
        "rows": rows,
        "depth": depth,
        "width": width,
        "entries": entries,
        "shift": tile.chunk.bit_length() - 1,
        "probes": rows.bit_length(),
        "SUM": triton_dtype(total),
    }
    (_launch_segments if tile.segmented and may_segment else _launch_rows)(ctx, tile, arguments)
    return out


def _launch_rows(ctx: Context, tile: CsrVariant, arguments: dict[str, Any]) -> None:
    rows, depth, width, entries = (arguments[name] for name in ("rows", "depth", "width", "entries"))
    chunks, blocks = entries // tile.chunk, ceil_div(width, tile.cols)
    total = math_dtype(arguments["values"].dtype)
    partials = ctx.empty((chunks, width), total) if min(entries, depth) >= 2 * tile.chunk else None
    shared: dict[str, Any] = {"partials": partials, **arguments}
    shared |= {"ROWS": tile.rows, "LANES": tile.lanes, "COLS": tile.cols}
    shared |= {"INDEX": _index_type(ctx, shared), "warps": 1 if tile.rows == 1 else 4}
    if partials:
        marks, block = ctx.empty((chunks,), torch.int8), search_block(chunks, ctx.target)
        search: dict[str, Any] = {"marks": marks, "BLOCK": block, "warps": 4}
        ctx.launch(csr_kernels.mark_chunks, ceil_div(chunks, block), **shared | search)
        ctx.launch(csr_kernels.sum_chunks, ceil_div(chunks, tile.rows) * blocks, **shared, marks=marks)
    ctx.launch(csr_kernels.sum_rows, ceil_div(rows, tile.rows) * blocks, **shared)


def _launch_segments(ctx: Context, tile: CsrVariant, arguments: dict[str, Any]) -> None:
    rows, total = arguments["rows"], math_dtype(arguments["values"].dtype)
    chunks, index = ceil_div(arguments["entries"], tile.chunk), _index_type(ctx, arguments)
    block = search_block(chunks + 1, ctx.target)
    shared: dict[str, Any] = {
        **arguments,
        "first_rows": ctx.empty((chunks + 1,), torch.int32 if index == tl.int32 else torch.int64),
        "partials": ctx.empty((chunks,), total),
        "tails": ctx.empty((rows,), total),
        "chunks": chunks,
        "CHUNK": tile.chunk,
        "BLOCK": block,
        "INDEX": index,
    }
    ctx.launch(csr_kernels.find_first_rows, ceil_div(chunks + 1, block), **shared)
    ctx.launch(csr_kernels.sum_segments, chunks, **shared)
    ctx.launch(csr_kernels.add_segments, ceil_div(rows, block), **shared)


def _index_type(ctx: Context, arguments: dict[str, Any]) -> tl.dtype:
    return ctx.index_type(*(x for x in arguments.values() if isinstance(x, TensorSpec)))


def _as_matrix(x: TensorSpec) -> TensorSpec:
    return x if x.ndim == 2 else x.unsqueeze(1)
