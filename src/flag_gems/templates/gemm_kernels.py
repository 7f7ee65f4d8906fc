# mypy: allow-untyped-defs, allow-incomplete-defs
"""The GEMM template: one main loop, two schedulers and a replaceable epilogue."""

import triton
import triton.language as tl

from flag_gems.templates.tile_kernels import (
    RAGGED,
    grouped_tile,
    load_tile,
    number,
    store_tile,
    tile_mask,
    tile_pointers,
)

# One step of a matmul.
#
# PRECISION is `tl.dot`'s; "fp8", "fp8_fast" or "int8" for those operands; or "fp64" or "int64" for sums made
# without `tl.dot`.


@triton.jit
def empty_sum(ROWS: tl.constexpr, COLS: tl.constexpr, PRECISION: tl.constexpr):
    if PRECISION == "fp64":
        acc = tl.zeros((ROWS, COLS), tl.float64)
    elif PRECISION == "int64":
        acc = tl.zeros((ROWS, COLS), tl.int64)
    elif PRECISION == "int8":
        acc = tl.zeros((ROWS, COLS), tl.int32)
    else:
        acc = tl.zeros((ROWS, COLS), tl.float32)
    return acc


@triton.jit
def _nearest_tf32(x):
    """Matrix units drop the last 13 bits, so half of their weight is added first. That could wrap a NaN."""
    return tl.where(x == x, (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True), x)


@triton.jit
def dot(x, y, acc, PRECISION: tl.constexpr):
    """`tl.dot`, with TF32 operands rounded as cuBLAS rounds them. Truncated, every term would shrink."""
    if PRECISION == "tf32":
        x = _nearest_tf32(x)
        y = _nearest_tf32(y)
    # Triton 3.2's `tl.dot` does not know a None that has been passed on.
    return (
        tl.dot(x, y, input_precision=PRECISION)
        if acc is None
        else tl.dot(x, y, acc, input_precision=PRECISION)
    )


@triton.jit
def add_dot(acc, x, y, PRECISION: tl.constexpr):
    if PRECISION == "fp8":
        # Hopper's matrix units keep fewer bits than fp32 has, so each step's sum is added outside them.
        acc = tl.dot(x, y, acc, max_num_imprecise_acc=x.shape[1])
    elif PRECISION == "fp8_fast":
        acc = tl.dot(x, y, acc)
    elif PRECISION == "int8":
        acc = tl.dot(x, y, acc, out_dtype=tl.int32)
    elif acc.dtype == tl.float32:
        acc = dot(x, y, acc, PRECISION)
    else:
        acc += tl.sum(x.to(acc.dtype)[:, :, None] * y.to(acc.dtype)[None, :, :], 1)
    return acc


# c = epilogue(a @ b), for a of (batch, m, k) and b of (batch, k, n).
#
# A unit of work is one BLOCK_M by BLOCK_N tile of one batch, over one of `splits` parts of k. With several
# parts, c holds their unrounded sums and `add_splits` finishes.
#
# A variation replaces `add_step` or `finish`, and passes what they need in `arg0` to `arg7`, since the
# portable tier has no tuples. An argument that is None costs nothing.


@triton.jit
def epilogue(
    acc, batch, row, col, m, n, extra, extra_batch, extra_row, extra_col, alpha, beta, INDEX: tl.constexpr
):
    """Replaced through `bind_hooks`. Gets the tile of sums at corner (row, col); returns what to store."""
    return acc


@triton.jit
def add_step(
    acc, x, y, row, col, depth, m, n, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7, PRECISION: tl.constexpr
):  # fmt: skip
    """Replaced through `bind_hooks`. Adds the matmul of the tiles at (row, depth) and (depth, col)."""
    return add_dot(acc, x, y, PRECISION)


@triton.jit
def finish(tile, up_acc, row, col, m, n, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7, INDEX: tl.constexpr):
    """Replaced through `bind_hooks`. Gets the epilogue's result, and the sums of a @ up if there is one."""
    return tile


@triton.jit
def picked_rows(x, picks, row, rows, x_row, ROWS: tl.constexpr, INDEX: tl.constexpr):
    """A column of pointers, which stands for a matrix whose row stride is 0."""
    places = row + tl.arange(0, ROWS)
    return x + (tl.load(picks + places, places < rows, other=0).to(INDEX) * x_row)[:, None]


@triton.jit
def load_operand(
    x, batch, row, col, rows, cols, x_batch, x_row, x_col,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACCESS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """With a descriptor, `x_batch` is 1, or 0 where one matrix serves the whole batch.

    Gathered, it points to the numbers of the rows to take. Ragged, it is the first of the stored rows.
    """
    if ACCESS == "tma":
        tile = x.load([batch * x_batch, row, col]).reshape(ROWS, COLS)
    elif ACCESS == "tma_transposed":
        tile = tl.trans(x.load([batch * x_batch, col, row]).reshape(COLS, ROWS))
    elif ACCESS == "ragged":
        tile = x.load([RAGGED, x_batch + rows, row - rows + RAGGED, col]).reshape(ROWS, COLS)
    elif ACCESS == "ragged_transposed":
        tile = tl.trans(x.load([RAGGED, x_batch + cols, col - cols + RAGGED, row]).reshape(COLS, ROWS))
    elif ACCESS == "gathered":
        tile = load_tile(
            picked_rows(x, x_batch, row, rows, x_row, ROWS, INDEX),
            row,
            col,
            rows,
            cols,
            0,
            x_col,
            ROWS,
            COLS,
            INDEX,
        )
    else:
        if ACCESS == "padded":
            if cols is not None:
                cols = tl.cdiv(cols, 16) * 16
        if ACCESS == "padded_transposed":
            if rows is not None:
                rows = tl.cdiv(rows, 16) * 16
        tile = load_tile(
            x + tl.cast(batch, INDEX) * x_batch, row, col, rows, cols, x_row, x_col, ROWS, COLS, INDEX
        )
    return tile


@triton.jit
def _halves(tile):
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _store_halves(c, tile, row, col, m, n, c_row, c_col, ADDS: tl.constexpr, INDEX: tl.constexpr):
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1] // 2
    left, right = _halves(tile.to(c.dtype.element_ty))
    for side in tl.static_range(2):
        pointers = tile_pointers(c, row, col + side * COLS, c_row, c_col, ROWS, COLS, INDEX)
        inside = tile_mask(row, col + side * COLS, m, n, ROWS, COLS)
        if ADDS:  # Nothing waits for the sum, so the next tile's matmuls overlap it.
            tl.atomic_add(pointers, right if side else left, inside, sem="relaxed")
        else:
            tl.store(pointers, right if side else left, inside)


@triton.jit
def store_result(
    c, tile, batch, row, col, m, n, c_batch, c_row, c_col, ACCESS: tl.constexpr, INDEX: tl.constexpr
):
    if ACCESS == "tma":
        c.store([batch, row, col], tile.to(c.dtype).reshape(1, tile.shape[0], tile.shape[1]))
    elif ACCESS == "tma_halves":
        # Half the staging buffer leaves room for one more pipeline stage.
        HALF: tl.constexpr = tile.shape[1] // 2
        left, right = _halves(tile.to(c.dtype))
        c.store([batch, row, col], left.reshape(1, tile.shape[0], HALF))
        c.store([batch, row, col + HALF], right.reshape(1, tile.shape[0], HALF))
    elif (ACCESS == "quarters") or (ACCESS == "added_quarters"):
        # Each passes through a staging buffer that fits beside the pipeline.
        left, right = _halves(tile)
        start = c + tl.cast(batch, INDEX) * c_batch
        ADDS: tl.constexpr = ACCESS == "added_quarters"
        _store_halves(start, left, row, col, m, n, c_row, c_col, ADDS, INDEX)
        _store_halves(start, right, row, col + left.shape[1], m, n, c_row, c_col, ADDS, INDEX)
    else:
        store_tile(c + tl.cast(batch, INDEX) * c_batch, tile, row, col, m, n, c_row, c_col, INDEX)


@triton.jit
def locate_tile(unit, m, n, group, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """The matrix of c that a unit of work writes, and the corner of its tile."""
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = tl.cdiv(n, BLOCK_N)
    matrix = unit // (tiles_m * tiles_n)
    tile_m, tile_n = grouped_tile(unit - matrix * tiles_m * tiles_n, tiles_m, tiles_n, group)
    return matrix, tile_m * BLOCK_M, tile_n * BLOCK_N


@triton.jit
def sum_steps(
    a, b, up, batch, row, col, first_step, steps, m, n, k, a_batch, a_row, a_col, b_batch, b_row, b_col,
    arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """One tile of a @ b and of a @ up, which share each load of a. `up` is laid out as b, or is None."""
    acc = empty_sum(BLOCK_M, BLOCK_N, PRECISION)
    up_acc = empty_sum(BLOCK_M, BLOCK_N, PRECISION)
    for step in range(steps):
        depth = (first_step + step) * BLOCK_K
        x = load_operand(a, batch, row, depth, m, k, a_batch, a_row, a_col, BLOCK_M, BLOCK_K, A_ACCESS, INDEX)
        y = load_operand(b, batch, depth, col, k, n, b_batch, b_row, b_col, BLOCK_K, BLOCK_N, B_ACCESS, INDEX)
        if up is not None:
            z = load_operand(
                up, batch, depth, col, k, n, b_batch, b_row, b_col, BLOCK_K, BLOCK_N, B_ACCESS, INDEX
            )
            up_acc = add_dot(up_acc, x, z, PRECISION)
        acc = add_step(
            acc, x, y, row, col, depth, m, n, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7, PRECISION
        )
    return acc, up_acc


@triton.jit
def main_loop(
    a, b, batch, row, col, first_step, steps, m, n, k, a_batch, a_row, a_col, b_batch, b_row, b_col,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The tile of a @ b whose corner is (row, col). `k` is None where no step can pass the end."""
    acc, _unused = sum_steps(
        a, b, None, batch, row, col, first_step, steps, m, n, k, a_batch, a_row, a_col, b_batch, b_row, b_col,
        None, None, None, None, None, None, None, None,
        BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
    )  # fmt: skip
    return acc


@triton.jit
def _multiply_tile(
    unit, a, b, c, extra, alpha, beta, m, n, k, steps, splits,
    a_batch, a_row, a_col, b_batch, b_row, b_col, c_batch, c_row, c_col, extra_batch, extra_row, extra_col,
    up, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, C_ACCESS: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    matrix, row, col = locate_tile(unit, m, n, GROUP, BLOCK_M, BLOCK_N)
    batch = matrix // splits
    first_step = (matrix - batch * splits) * steps
    acc, up_acc = sum_steps(
        a, b, up, batch, row, col, first_step, steps, m, n, k, a_batch, a_row, a_col, b_batch, b_row, b_col,
        arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7,
        BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
    )  # fmt: skip
    tile = epilogue(acc, batch, row, col, m, n, extra, extra_batch, extra_row, extra_col, alpha, beta, INDEX)
    tile = finish(tile, up_acc, row, col, m, n, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7, INDEX)
    store_result(c, tile, matrix, row, col, m, n, c_batch, c_row, c_col, C_ACCESS, INDEX)


@triton.jit(do_not_specialize=["units", "steps"])
def gemm(
    a, b, c, extra, alpha, beta, m, n, k, units, steps, splits,
    a_batch, a_row, a_col, b_batch, b_row, b_col, c_batch, c_row, c_col, extra_batch, extra_row, extra_col,
    up, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, C_ACCESS: tl.constexpr,
    PRECISION: tl.constexpr, SCHEDULE: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program takes one unit, or every `num_programs`th."""
    if SCHEDULE == "pipelined":
        # Flattening the two loops lets the next tile's loads overlap this tile's epilogue.
        # Triton 3.0 lacks `assume`, and looks up `tl.assume` even in a branch that it does not compile.
        getattr(tl, "assume")(steps > 0)  # noqa: B009
        for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), flatten=True):
            _multiply_tile(
                unit, a, b, c, extra, alpha, beta, m, n, k, steps, splits, a_batch, a_row, a_col,
                b_batch, b_row, b_col, c_batch, c_row, c_col, extra_batch, extra_row, extra_col,
                up, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7,
                BLOCK_M, BLOCK_N, BLOCK_K, GROUP, A_ACCESS, B_ACCESS, C_ACCESS, PRECISION, INDEX,
            )  # fmt: skip
    else:
        end = units if SCHEDULE == "looped" else tl.program_id(0) + 1
        stride = tl.num_programs(0) if SCHEDULE == "looped" else 1
        for unit in range(tl.program_id(0), end, stride):
            _multiply_tile(
                unit, a, b, c, extra, alpha, beta, m, n, k, steps, splits, a_batch, a_row, a_col,
                b_batch, b_row, b_col, c_batch, c_row, c_col, extra_batch, extra_row, extra_col,
                up, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7,
                BLOCK_M, BLOCK_N, BLOCK_K, GROUP, A_ACCESS, B_ACCESS, C_ACCESS, PRECISION, INDEX,
            )  # fmt: skip


@triton.jit(do_not_specialize=["units", "steps"])
def gated_gemm_in_turns(
    a, b, up, c, extra, alpha, beta, m, n, units, steps,
    c_batch, c_row, c_col, extra_batch, extra_row, extra_col, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, C_ACCESS: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`gemm` with an `up`, persistent: a tile of a @ b, and then the same tile of a @ up.

    The first waits in 16 bits, as it would between separate ops. That leaves registers for a full tile, and
    the flattened loop has one matmul, which ptxas needs to overlap them.
    """
    first, stride = tl.program_id(0), tl.num_programs(0)
    gate = tl.zeros((BLOCK_M, BLOCK_N), a.dtype)
    getattr(tl, "assume")(steps > 0)  # noqa: B009
    for turn in tl.range(0, 2 * tl.cdiv(units - first, stride), flatten=True):
        _matrix, row, col = locate_tile(first + turn // 2 * stride, m, n, GROUP, BLOCK_M, BLOCK_N)
        weight = b
        if turn % 2 == 1:
            weight = up
        acc = main_loop(
            a, weight, 0, row, col, 0, steps, m, n, None, 0, None, None, 0, None, None,
            BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
        )  # fmt: skip
        if turn % 2 == 0:
            acc = epilogue(
                acc, 0, row, col, m, n, extra, extra_batch, extra_row, extra_col, alpha, beta, INDEX
            )
            gate = acc.to(a.dtype)
        else:
            acc = finish(
                gate.to(tl.float32),
                acc,
                row,
                col,
                m,
                n,
                arg0,
                arg1,
                arg2,
                arg3,
                arg4,
                arg5,
                arg6,
                arg7,
                INDEX,
            )
            store_result(c, acc, 0, row, col, m, n, c_batch, c_row, c_col, C_ACCESS, INDEX)


@triton.jit(do_not_specialize=["splits", "first_program"])
def add_splits(
    parts, c, extra, alpha, beta, m, n, splits, first_program,
    parts_batch, parts_row, c_batch, c_row, c_col, extra_batch, extra_row, extra_col,
    arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, AT_ONCE: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Sums one tile's parts in a fixed order, so the result is the same on every run, and finishes it."""
    batch, row, col = locate_tile(first_program + tl.program_id(0), m, n, 1, BLOCK_M, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), parts.dtype.element_ty)
    if AT_ONCE == 1:
        for split in range(splits):
            part = parts + tl.cast(batch * splits + split, INDEX) * parts_batch
            acc += load_tile(part, row, col, m, n, parts_row, 1, BLOCK_M, BLOCK_N, INDEX)
    else:  # One wait for memory, where a loop over many parts would make one after another.
        split = tl.arange(0, AT_ONCE)[:, None, None]
        first = tile_pointers(parts, row, col, parts_row, 1, BLOCK_M, BLOCK_N, INDEX)[None, :, :]
        inside = tile_mask(row, col, m, n, BLOCK_M, BLOCK_N)[None, :, :] & (split < splits)
        acc += tl.sum(tl.load(first + (batch * splits + split).to(INDEX) * parts_batch, inside, other=0), 0)
    tile = epilogue(acc, batch, row, col, m, n, extra, extra_batch, extra_row, extra_col, alpha, beta, INDEX)
    tile = finish(tile, None, row, col, m, n, arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7, INDEX)
    store_result(c, tile, batch, row, col, m, n, c_batch, c_row, c_col, "pointers", INDEX)


@triton.jit(do_not_specialize=["rows", "first_program"])
def pad_rows(
    x, padded, rows, cols, padded_cols, first_program, x_batch, x_row, x_col, padded_batch,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Copies one tile of a matrix to longer rows, which end in zeros."""
    batch, row, col = locate_tile(first_program + tl.program_id(0), rows, cols, 1, ROWS, COLS)
    tile = load_tile(x + batch.to(INDEX) * x_batch, row, col, rows, cols, x_row, x_col, ROWS, COLS, INDEX)
    store_tile(
        padded + batch.to(INDEX) * padded_batch, tile, row, col, rows, padded_cols, padded_cols, 1, INDEX
    )


# Epilogues for the GEMM template.


@triton.jit
def scale_and_add(
    acc, batch, row, col, m, n, bias, bias_batch, bias_row, bias_col, alpha, beta, INDEX: tl.constexpr
):  # fmt: skip
    """alpha * acc + beta * bias. None stands for a factor of 1, no bias, or a bias that all rows share."""
    if alpha is not None:
        acc *= number(alpha, acc.dtype)
    if bias is not None:
        bias += tl.cast(batch, INDEX) * bias_batch
        if bias_row is None:
            cols = (col + tl.arange(0, acc.shape[1])).to(INDEX)
            term = tl.load(bias + cols * bias_col, cols < n)[None, :]
        else:
            term = load_tile(bias, row, col, m, n, bias_row, bias_col, acc.shape[0], acc.shape[1], INDEX)
        if beta is None:
            acc += term.to(acc.dtype)
        else:
            acc += number(beta, acc.dtype) * term.to(acc.dtype)
    return acc
