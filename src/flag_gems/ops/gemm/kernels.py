# mypy: allow-untyped-defs, allow-incomplete-defs
"""Two more schedules for the GEMM's main loop, where `offsets` holds the end of each group along m or k.

Offsets are clamped to the matrix, so wrong ones cause no stray access. `check_offsets` reports them.
"""

import triton
import triton.language as tl

from flag_gems.templates.gemm_kernels import locate_tile, main_loop, picked_rows, store_result
from flag_gems.templates.tile_kernels import RAGGED, grouped_tile, store_tile


@triton.jit
def _end(offsets, offsets_group, group, groups, length):
    """Group -1 ends at 0, and one more group after the last takes what is left."""
    end = tl.load(offsets + tl.maximum(group, 0) * offsets_group, (group >= 0) & (group < groups), other=0)
    return tl.where(group < groups, tl.minimum(tl.maximum(end, 0), length), length)


@triton.jit(do_not_specialize=["first_program", "groups", "length"])
def check_offsets(offsets, first_program, groups, length, offsets_group, BLOCK: tl.constexpr):
    """A launch of its own, since an assertion would serialise the matrix instructions beside it."""
    group = (first_program + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    live = group < groups
    start = tl.load(offsets + (group - 1) * offsets_group, live & (group > 0), other=0)
    end = tl.load(offsets + group * offsets_group, live, other=0)
    tl.device_assert((start <= end) & (end <= length), "offs must rise from 0 to at most what it divides")


@triton.jit
def locate_group_tile(
    offsets, offsets_group, program, groups, m, n, tiles_m, steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """A program's group, the corner of its tile, where the group's rows end, and how many steps it takes.

    Group g's row tiles are numbered from `start // BLOCK_M + g`. That wastes at most one number for
    each group, and lets a program find its group by counting, with no prefix sum.
    """
    tile_m, tile_n = grouped_tile(program, tiles_m, tl.cdiv(n, BLOCK_N), GROUP)
    group = 0
    for first in range(0, groups, 128):
        others = first + tl.arange(0, 128)
        next_tile = _end(offsets, offsets_group, others, groups, m) // BLOCK_M + others + 1
        group += tl.sum(((others < groups) & (next_tile <= tile_m)).to(tl.int32))
    start = _end(offsets, offsets_group, group - 1, groups, m)
    end = _end(offsets, offsets_group, group, groups, m)
    row = start + tl.maximum(tile_m - start // BLOCK_M - group, 0) * BLOCK_M
    return group, row, tile_n * BLOCK_N, end, tl.where((row < end) & (group < groups), steps, 0)


@triton.jit(do_not_specialize=["first_program", "groups", "m", "tiles_m", "steps"])
def gemm_row_groups(
    a, b, c, offsets, picks, first_program, groups, m, n, k, tiles_m, steps,
    a_row, a_col, b_batch, b_row, b_col, c_row, c_col, offsets_group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """c[rows of g] = a[rows of g] @ b[g], with zeros after the last group. A program owns one tile."""
    group, row, col, end, steps = locate_group_tile(
        offsets, offsets_group, first_program + tl.program_id(0), groups, m, n, tiles_m, steps,
        BLOCK_M, BLOCK_N, GROUP,
    )  # fmt: skip
    acc = main_loop(
        a if picks is None else picked_rows(a, picks, row, end, a_row, BLOCK_M, INDEX), b,
        group, row, col, 0, steps, end, n, k, 0, a_row if picks is None else 0, a_col, b_batch, b_row, b_col,
        BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
    )  # fmt: skip
    store_tile(c, acc, row, col, end, n, c_row, c_col, INDEX)


@triton.jit
def find_row_tiles(offsets, offsets_group, tile_m, groups, m, BLOCK_M: tl.constexpr, GROUPS: tl.constexpr):
    """For a vector of row tiles: each one's group, first row and end; and how many there are."""
    each = tl.arange(0, GROUPS)
    starts = _end(offsets, offsets_group, each - 1, groups, m)
    ends = _end(offsets, offsets_group, each, groups, m)
    counts = tl.where(each < groups, tl.cdiv(tl.maximum(ends - starts, 0), BLOCK_M), 0)
    passed = tl.cumsum(counts, 0)[None, :] <= tile_m[:, None]
    group = tl.minimum(tl.sum(passed.to(tl.int32), 1), groups - 1)
    within = tile_m - tl.sum(tl.where(passed, counts[None, :], 0), 1)
    first = _end(offsets, offsets_group, group - 1, groups, m) + within * BLOCK_M
    return group, first, _end(offsets, offsets_group, group, groups, m), tl.sum(counts)


@triton.jit(do_not_specialize=["first_program", "groups", "m", "tiles_m"])
def list_row_tiles(
    offsets, table, first_program, groups, m, tiles_m, offsets_group,
    BLOCK_M: tl.constexpr, TILES: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Writes how many row tiles the groups fill, and then each one's group, first row and end."""
    tile_m = (first_program + tl.program_id(0)) * TILES + tl.arange(0, TILES)
    group, first, end, count = find_row_tiles(offsets, offsets_group, tile_m, groups, m, BLOCK_M, GROUPS)
    entry = table + 1 + 3 * tile_m
    tl.store(entry, group, tile_m < tiles_m)
    tl.store(entry + 1, first, tile_m < tiles_m)
    tl.store(entry + 2, end, tile_m < tiles_m)
    if first_program + tl.program_id(0) == 0:
        tl.store(table, tl.minimum(count, tiles_m))


@triton.jit
def store_group_rows(c_rows, tile, row, col, end):
    """Through a ragged descriptor, which drops the rows from `end` on."""
    tile = tile.to(c_rows.dtype).reshape(1, 1, tile.shape[0], tile.shape[1])
    c_rows.store([RAGGED, end, row - end + RAGGED, col], tile)


@triton.jit
def zero_last_rows(
    c, offsets, offsets_group, groups, m, n, tiles_n, c_row, BLOCK_N: tl.constexpr, INDEX: tl.constexpr
):
    """Those after the last group. All programs share them."""
    after = _end(offsets, offsets_group, groups - 1, groups, m)
    for unit in range(tl.program_id(0), tl.cdiv(m - after, 16) * tiles_n, tl.num_programs(0)):
        nothing = tl.zeros((16, BLOCK_N), tl.float32)
        store_tile(c, nothing, after + unit // tiles_n * 16, unit % tiles_n * BLOCK_N, m, n, c_row, 1, INDEX)


@triton.jit(do_not_specialize=["groups", "m", "steps"])
def gemm_listed_tiles(
    a, b, c, c_rows, offsets, table, groups, m, n, steps, b_batch, c_row, offsets_group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    B_ACCESS: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """As `gemm_row_groups`, through TMA. A program takes every `num_programs`th of the listed tiles."""
    tiles_m = tl.load(table)
    tiles_n = tl.cdiv(n, BLOCK_N)
    getattr(tl, "assume")(steps > 0)  # noqa: B009
    for unit in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        tile_m, tile_n = grouped_tile(unit, tiles_m, tiles_n, GROUP)
        entry = table + 1 + 3 * tile_m
        row = tl.load(entry + 1)
        col = tile_n * BLOCK_N
        acc = main_loop(
            a, b, tl.load(entry), row, col, 0, steps, m, n, None, 0, None, None, b_batch, None, None,
            BLOCK_M, BLOCK_N, BLOCK_K, "tma", B_ACCESS, PRECISION, INDEX,
        )  # fmt: skip
        store_group_rows(c_rows, acc, row, col, tl.load(entry + 2))
    zero_last_rows(c, offsets, offsets_group, groups, m, n, tiles_n, c_row, BLOCK_N, INDEX)


@triton.jit
def _multiply_depth_group(
    unit, a, b, c, offsets, picks, groups, m, n, k,
    a_row, a_col, b_row, b_col, c_batch, c_row, c_col, offsets_group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, C_ACCESS: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    group, row, col = locate_tile(unit, m, n, GROUP, BLOCK_M, BLOCK_N)
    start = _end(offsets, offsets_group, group - 1, groups, k)
    depth = tl.maximum(_end(offsets, offsets_group, group, groups, k) - start, 0)
    if A_ACCESS == "pointers":
        a += start.to(INDEX) * a_col
    if B_ACCESS == "pointers":
        b += start.to(INDEX) * b_row
    # An empty group takes one step of zeros, so that the loop can be flattened.
    steps = tl.maximum(tl.cdiv(depth, BLOCK_K), 1)
    acc = main_loop(
        a, b, 0, row, col, 0, steps, m, n, depth, start, a_row, a_col,
        start if picks is None else picks + start, b_row, b_col,
        BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
    )  # fmt: skip
    store_result(c, acc, group, row, col, m, n, c_batch, c_row, c_col, C_ACCESS, INDEX)


@triton.jit(do_not_specialize=["first_program", "units", "groups", "k"])
def gemm_depth_groups(
    a, b, c, offsets, picks, first_program, units, groups, m, n, k,
    a_row, a_col, b_row, b_col, c_batch, c_row, c_col, offsets_group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, C_ACCESS: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """c[g] = a[:, part g] @ b[part g]. A program owns one tile, or every `num_programs`th of `units`."""
    if units is None:
        _multiply_depth_group(
            first_program + tl.program_id(0), a, b, c, offsets, picks, groups, m, n, k,
            a_row, a_col, b_row, b_col, c_batch, c_row, c_col, offsets_group,
            BLOCK_M, BLOCK_N, BLOCK_K, GROUP, A_ACCESS, B_ACCESS, C_ACCESS, PRECISION, INDEX,
        )  # fmt: skip
    else:
        for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), flatten=True):
            _multiply_depth_group(
                unit, a, b, c, offsets, picks, groups, m, n, k,
                a_row, a_col, b_row, b_col, c_batch, c_row, c_col, offsets_group,
                BLOCK_M, BLOCK_N, BLOCK_K, GROUP, A_ACCESS, B_ACCESS, C_ACCESS, PRECISION, INDEX,
            )  # fmt: skip
