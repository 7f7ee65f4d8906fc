# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""What both passes of the Hopper form share: barriers, TMA, wgmma, and finding a program's work.

They are written in Gluon, where a program's warps form *partitions* that each run a function of their own.
Tiles pass between them through rings in shared memory. A slot's `full` barrier takes one arrival and TMA's
bytes, and its `empty` barrier one arrival from each partition that reads it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from flag_gems.ops.attention import sequence_kernels, tiles
from flag_gems.runtime.specs import RAGGED_ROWS

OWNED = gl.constexpr(tiles.SPECIALISED.owned)
HALF = gl.constexpr(tiles.SPECIALISED.owned // 2)
"""The rows of one warpgroup, and of one wgmma."""
RAGGED = gl.constexpr(RAGGED_ROWS)
SPAN_FIELDS = gl.constexpr(sequence_kernels.SPAN_FIELDS.value)
UNSPECIALISED = (
    "heads", "group", "queries", "keys", "offset", "right", "left", "units", "tiles", "swizzle",
    "listed_batch", "listed_tile", "segments_q_batch", "segments_k_batch",
)  # fmt: skip


class Sizes(NamedTuple):
    """The work is `tiles` owned tiles for each of `units` heads, counted across the batch.

    Query i is at position i + `offset`. It sees `left` keys before that (None for all), and `right` after.
    """

    heads: Any
    group: Any
    queries: Any
    keys: Any
    offset: Any
    right: Any
    left: Any
    units: Any
    tiles: Any
    swizzle: Any


class Tables(NamedTuple):
    """What `list_spans` wrote for packed sequences; or segments, and what `list_tiles` wrote. Else None."""

    spans: Any
    listed: Any
    listed_batch: Any
    listed_tile: Any
    q_ids: Any
    q_ids_batch: Any
    k_ids: Any
    k_ids_batch: Any


class Span(NamedTuple):
    """The sequence that an owned tile lies in, and that tile's first row there."""

    start: Any
    q_first: Any
    queries: Any
    k_first: Any
    keys: Any
    shift: Any
    sequence: Any


class Walk(NamedTuple):
    """The other side's tiles that an owned tile meets: `count` of them from `first`, which is a tile's number
    or a place in a list. In a list, the first `plain` hide nothing."""

    first: Any
    count: Any
    plain: Any


@gluon.constexpr_function
def sums_layout(width):
    """The registers of one warpgroup's wgmma result."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def swizzled(bits):
    return gl.NVMMASharedLayout(128, bits, 2)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def advance(slot, phase, SLOTS: gl.constexpr):
    """A ring's next slot, and the parity of the lap that it is on."""
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def arrive(barrier):
    """Once for the partition. One thread does it, so all the others must have got here first."""
    gl.thread_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def end_basic_block(nonnegative):
    """A branch that is never taken. Without it ptxas lifts a wgmma's wait above the arithmetic that should
    hide it. The loop sleeps because one with no effect would be deleted."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ge.s32 p, $1, 0; @p bra.uni go; "
        "never: nanosleep.u32 1; bra.uni never; go: mov.u32 $0, 0; }",
        "=r,r", [nonnegative], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def exp2(x):
    """One instruction. `gl.exp2` adds three to keep subnormal results, which no weight needs."""
    return gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def start_load(x, batch, head, row, end, barrier, tile, wanted=True):
    """Rows from `end` on arrive as zeros. Packed sequences' descriptors are ragged, and have 5 dimensions."""
    block = tile.reshape(x.block_shape)
    if len(x.block_shape) == 5:
        tma.async_copy_global_to_shared(x, [RAGGED, end, head, row - end + RAGGED, 0], barrier, block, wanted)
    else:
        tma.async_copy_global_to_shared(x, [batch, head, row, 0], barrier, block, wanted)


@gluon.jit
def stage(staging, values, PENDING: gl.constexpr):
    """Writes `staging` for TMA to read, once at most PENDING of the partition's stores are still reading."""
    tma.store_wait(PENDING)
    gl.thread_barrier()  # Only the thread that issued them has waited.
    staging.store(values)
    fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def start_store(x, batch, head, row, end, staging, values):
    stage(staging, values.to(staging.dtype), 0)
    block = staging.reshape(x.block_shape)
    if len(x.block_shape) == 5:
        tma.async_copy_shared_to_global(x, [RAGGED, end, head, row - end + RAGGED, 0], block)
    else:
        tma.async_copy_shared_to_global(x, [batch, head, row, 0], block)


@gluon.jit
def start_matmul(a, b):
    """Into fresh registers."""
    ROWS: gl.constexpr = a.shape[0]
    COLS: gl.constexpr = b.shape[1]
    sums = gl.zeros([ROWS, COLS], gl.float32, sums_layout(COLS))
    return warpgroup_mma(a, b, sums, use_acc=False, is_async=True)


@gluon.jit
def as_left_operand(x, DTYPE: gl.constexpr, WIDTH: gl.constexpr):
    """For a matmul whose result is WIDTH wide. No data moves."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, sums_layout(WIDTH), 2)
    return gl.convert_layout(x.to(DTYPE), LAYOUT, assert_trivial=True)


@gluon.jit
def row_numbers(x):
    return gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))


@gluon.jit
def column_numbers(x):
    """As the sum of a constant for each register and one number for each thread. Added up, LLVM would hoist
    them out of the loop into dozens of registers."""
    cols = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    return cols & -7, cols & 6


@gluon.jit
def keep_columns(scores, first, last):
    """Hides the rest of each row. Either bound may be None."""
    of_register, of_thread = column_numbers(scores)
    if first is not None:
        scores = gl.where(of_register >= first[:, None] - of_thread, scores, float("-inf"))
    if last is not None:
        scores = gl.where(of_register <= last[:, None] - of_thread, scores, float("-inf"))
    return scores


@gluon.jit
def keep_own_segments(scores, row_ids, row, rows, col_ids, col, cols):
    """The tile starts at `row` and `col`, and each side has an id for so many `rows` and `cols`."""
    own_rows = row + row_numbers(scores)
    of_register, of_thread = column_numbers(scores)
    of_rows = gl.load(row_ids + own_rows, own_rows < rows, -1)[:, None]
    of_cols = gl.load(col_ids + (col + of_thread) + of_register, of_register < cols - col - of_thread, -1)
    return gl.where((of_rows == of_cols) & (of_rows >= 0), scores, float("-inf"))


@gluon.jit
def segments_of(tables, batch):
    batch = batch.to(gl.int64)
    return tables.q_ids + batch * tables.q_ids_batch, tables.k_ids + batch * tables.k_ids_batch


@gluon.jit
def locate(item, sizes):
    """An item's unit and tile. `swizzle` units run together, tile by tile, and share the L2 cache."""
    first = item // (sizes.swizzle * sizes.tiles) * sizes.swizzle
    within = item - first * sizes.tiles
    width = gl.maximum(gl.minimum(sizes.swizzle, sizes.units - first), 1)
    return first + within % width, within // width


@gluon.jit
def find_span(tile, sizes, tables, BY_KEYS: gl.constexpr):
    if tables.spans is None:
        span = Span(tile * OWNED, 0, sizes.queries, 0, sizes.keys, sizes.offset, -1)
    else:
        row = tables.spans + tile * SPAN_FIELDS
        Q: gl.constexpr = 4 if BY_KEYS else 2
        K: gl.constexpr = 2 if BY_KEYS else 4
        queries, keys = gl.load(row + Q + 1), gl.load(row + K + 1)
        span = Span(
            gl.load(row), gl.load(row + Q), queries, gl.load(row + K), keys, keys - queries, gl.load(row + 1)
        )
    return span


@gluon.jit
def listed_walk(tables, batch, tile):
    """As `tile_list_kernels.listed_tiles`."""
    row = tables.listed + batch.to(gl.int64) * tables.listed_batch + tile.to(gl.int64) * tables.listed_tile
    plain = gl.load(row)
    return Walk(row + (tables.listed_tile // 2 + 1 - plain), plain + gl.load(row + 1), plain)


@gluon.jit
def tile_start(walk, index, tables, WALKED: gl.constexpr):
    if tables.listed is None:
        start = (walk.first + index) * WALKED
    else:
        start = gl.load(walk.first + gl.maximum(index, 0))
    return start
