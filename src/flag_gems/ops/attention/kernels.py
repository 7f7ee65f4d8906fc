# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the forward and backward kernels share: moving a head's rows, scoring a tile, and dropout."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.runtime.math_library import libdevice
from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.gemm_kernels import dot
from flag_gems.templates.tile_kernels import checked_span, grouped_tile, load_tile, store_tile

_SEARCHED = tl.constexpr(256)
LOG2_E = tl.constexpr(1.4426950408889634)
UNSPECIALISED = (
    "batches", "heads", "band", "first_program", "dropout_threshold", "window_offset", "window_right",
    "window_left", "packing_sequences", "scoring_slopes_batch", "listed_batch", "listed_head", "listed_tile",
)  # fmt: skip


class Rows(NamedTuple):
    """A tensor of (batch, head, row, DIM) and its strides. With no strides, `base` is a TMA descriptor."""

    base: Any
    batch: int | None
    head: int | None
    row: int | None
    DIM: tl.constexpr
    BLOCK_DIM: tl.constexpr
    INDEX: tl.constexpr


class Mask(NamedTuple):
    base: Any = None
    batch: int | None = None
    head: int | None = None
    row: int | None = None
    col: int | None = None


class Scoring(NamedTuple):
    """What is done to q @ k^T. NATURAL scores are kept in natural units, apart from their row's peak."""

    scale: float
    softcap: float | None
    slopes: Any
    slopes_batch: int | None
    NATURAL: tl.constexpr
    QUICK_CAP: tl.constexpr
    SCORE_MOD: tl.constexpr
    MASK_MOD: tl.constexpr
    PROB_MOD: tl.constexpr


class Dropout(NamedTuple):
    seed: Any
    threshold: int
    keep_scale: float


class Window(NamedTuple):
    """The first query's position, and how far a query sees. None stands for 0, but for no limit in `left`."""

    offset: int | None
    right: int | None
    left: int | None
    CAUSAL: tl.constexpr


class Packing(NamedTuple):
    q_starts: Any = None
    k_starts: Any = None
    sequences: int | None = None


class Pages(NamedTuple):
    """Each sequence's row of the table, and its keys; how many pages there are, each of SIZE rows."""

    table: Any = None
    table_row: int | None = None
    k_lengths: Any = None
    total: int | None = None
    SIZE: tl.constexpr = None


class Segments(NamedTuple):
    """A number for each query and each key of each batch. A query sees only the keys that have its own,
    and none if that is negative."""

    q: Any = None
    q_batch: int | None = None
    k: Any = None
    k_batch: int | None = None


class TileList(NamedTuple):
    """For each owned tile, the tiles of the other side that a mask leaves, as `list_tiles` writes them."""

    base: Any = None
    batch: int | None = None
    head: int | None = None
    tile: Any = None


class Statistics(NamedTuple):
    log_sums: Any
    peaks: Any


@triton.jit
def locate(program, batches, heads, tiles, band):
    """The batch, head and tile of a program. `band` heads run together, each at the same tile."""
    head, tile = grouped_tile(program, batches * heads, tiles, band)
    return head // heads, head % heads, tile


@jit_with_groups
def head_start(x: Rows, batch, head):
    return x.base + tl.cast(batch, x.INDEX) * x.batch + tl.cast(head, x.INDEX) * x.head


@jit_with_groups
def load_rows(x: Rows, batch, head, row, length, ROWS: tl.constexpr):
    """ROWS rows of a head, padded with zeros to a block of features."""
    if x.row is None:
        tile = x.base.load([batch, head, row, 0]).reshape(ROWS, x.BLOCK_DIM)
    else:
        tile = load_tile(
            head_start(x, batch, head), row, 0, length, x.DIM if x.DIM < x.BLOCK_DIM else None, x.row, 1,
            ROWS, x.BLOCK_DIM, x.INDEX,
        )  # fmt: skip
    return tile


@jit_with_groups
def store_rows(x: Rows, tile, batch, head, row, length):
    first = head_start(x, batch, head)
    store_tile(first, tile, row, 0, length, x.DIM if x.DIM < x.BLOCK_DIM else None, x.row, 1, x.INDEX)


@jit_with_groups
def _row_pointers(x: Rows, batch, head, rows, inside):
    offsets = tl.cast(batch, x.INDEX) * x.batch + tl.cast(head, x.INDEX) * x.head + rows.to(x.INDEX) * x.row
    features = tl.arange(0, x.BLOCK_DIM)[None, :]
    return x.base + (offsets[:, None] + features), inside[:, None] & (features < x.DIM)


@jit_with_groups
def gather_rows(x: Rows, batch, head, rows, inside):
    """As `load_rows`, where each row may have a batch and a head of its own."""
    pointers, wanted = _row_pointers(x, batch, head, rows, inside)
    return tl.load(pointers, wanted, other=0)


@jit_with_groups
def scatter_rows(x: Rows, tile, batch, head, rows, inside):
    pointers, wanted = _row_pointers(x, batch, head, rows, inside)
    tl.store(pointers, tile.to(x.base.dtype.element_ty), wanted)


@jit_with_groups
def store_statistics(saved: Statistics, lse, place, inside, log_sum, peak, empty):
    """An infinite log-sum gives a row that saw no key zero weights in backward."""
    tl.store(saved.log_sums + place, tl.where(empty, float("inf"), log_sum), inside)
    natural = log_sum / LOG2_E
    if saved.peaks is not None:
        tl.store(saved.peaks + place, tl.where(empty, 0.0, peak), inside)
        natural += peak
    if lse is not None:
        tl.store(lse + place, tl.where(empty, float("-inf"), natural), inside)


@jit_with_groups
def chunked_product(
    batch, x: Rows, x_own_head, x_first, x_length, y: Rows, y_own_head, y_first, y_length,
    X_ROWS: tl.constexpr, Y_ROWS: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Rows of a head of x times rows of a head of y, reading CHUNK features of both at a time.

    It reads the rows that a program owns again at every step, where holding them would spill.
    """
    x_start = head_start(x, batch, x_own_head)
    y_start = head_start(y, batch, y_own_head)
    WIDTH: tl.constexpr = x.DIM if x.DIM % CHUNK else None
    product = tl.zeros((X_ROWS, Y_ROWS), tl.float32)
    for col in range(0, x.DIM, CHUNK):
        a = load_tile(x_start, x_first, col, x_length, WIDTH, x.row, 1, X_ROWS, CHUNK, x.INDEX)
        b = load_tile(y_start, y_first, col, y_length, WIDTH, y.row, 1, Y_ROWS, CHUNK, y.INDEX)
        product = dot(a, tl.trans(b), product, PRECISION)
    return product


@jit_with_groups
def scaled_scores(scores, scoring: Scoring, slope, positions, cols):
    """The scores after the scale, the cap and ALiBi's bias, and the cap's derivative.

    Only NATURAL scores are scaled here. Others are scaled in `weights`, together with the change of base.
    """
    derivative = 1.0
    if scoring.softcap is not None:
        if scoring.QUICK_CAP:
            ratio = 1 - 2 / (tl.exp2(scores * (scoring.scale / scoring.softcap * LOG2_E * 2)) + 1)
        else:
            ratio = libdevice.tanh(scores * (scoring.scale / scoring.softcap))
        scores = ratio * scoring.softcap
        derivative = 1 - ratio * ratio
    elif scoring.NATURAL:
        scores *= scoring.scale
    if slope is not None:
        scores -= slope * distance(positions, cols)
    return scores, derivative


@triton.jit
def distance(positions, cols):
    # Converted before they meet: a tile of conversions would cost as much as the exponentials.
    return tl.abs(positions.to(tl.float32) - cols.to(tl.float32))


@triton.jit
def apply_mask(scores, mask):
    if mask.dtype.is_floating():
        scores += mask.to(tl.float32)
    else:
        scores = tl.where(mask != 0, scores, float("-inf"))
    return scores


@jit_with_groups
def weights(scores, peak, log_sum, scoring: Scoring):
    """The softmax of scores, from what the forward pass kept of their row.

    An additive mask may be so large that adding the row's log-sum to it changes nothing, so NATURAL scores
    keep their peak apart. Otherwise `log_sum` includes it.
    """
    above = scores - peak if scoring.NATURAL else scores * (scoring.scale * LOG2_E) - log_sum
    # On a chip that sums a transposed tile in another order, a large score may round far above its peak.
    above = tl.where(above > 0, 0.0, above)
    return tl.exp2(above * LOG2_E - log_sum if scoring.NATURAL else above)


@triton.jit
def _mix(x):
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def dropout_keys(seed, head, rows):
    """A hash of the seed, the head (counted across the batch) and each query."""
    bits = tl.load(seed)
    key = _mix(bits.to(tl.uint32) + tl.cast(head, tl.uint32)) ^ (bits >> 32).to(tl.uint32)
    return _mix(_mix(key) + rows.to(tl.uint32))


@triton.jit
def kept(row_keys, cols, threshold):
    """Depends only on the seed and the position, so every tiling of both passes drops the same weights."""
    return (_mix(row_keys + cols.to(tl.uint32) * 0x9E3779B9) >> 8).to(tl.int32) >= threshold


# Which keys a tile of queries walks, and which of them each query sees.
#
# A query's position is its row plus `shift`. If CAUSAL, it sees no key more than `ahead` past that; and none
# more than `behind` before it, unless that is None.


@triton.jit
def clamp(x, least, most):
    return tl.minimum(tl.maximum(x, least), most)


@triton.jit
def key_range(
    first, last, keys, ahead, behind, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr, MASKED: tl.constexpr,
    SHIFTED: tl.constexpr,
):  # fmt: skip
    """Positions `first` to `last` see keys from `begin` to `end`, and all see those from `start` to `whole`.

    The first three are multiples of BLOCK_K.
    """
    if CAUSAL:
        whole = tl.minimum(first + ahead + 1, keys)
        end = tl.minimum(last + ahead + 1, keys)
        if SHIFTED:
            whole = tl.maximum(whole, 0)
        whole = whole // BLOCK_K * BLOCK_K
    else:
        whole = keys // BLOCK_K * BLOCK_K
        end = keys
    begin = 0
    start = 0
    if behind is not None:
        begin = tl.maximum(first - behind, 0) // BLOCK_K * BLOCK_K
        whole = tl.maximum(whole, begin)
        start = tl.minimum(tl.cdiv(tl.maximum(last - behind, 0), BLOCK_K) * BLOCK_K, whole)
    if MASKED:
        start = begin
        whole = begin
        # A masked call has keys. Unless ptxas can tell that the loop runs, it serialises the products.
        end = begin + tl.maximum(end - begin, 1)
    return begin, start, whole, end


@triton.jit
def share_of_range(begin, start, whole, end, split, splits, BLOCK_K: tl.constexpr):
    """One of `splits` even shares of a `key_range`."""
    share = tl.cdiv(tl.maximum(end - begin, 0), splits * BLOCK_K) * BLOCK_K
    low = begin + split * share
    high = low + share
    return low, clamp(start, low, high), clamp(whole, low, high), tl.minimum(end, high)


@triton.jit
def edge_tile(step, start, whole, behind, BLOCK_K: tl.constexpr):
    """The tile that a step of the edge loop reads. That loop takes a window's left edge, then its right.

    It counts without a gap, from just below `whole`, so its first steps are moved back to the left edge.
    """
    if behind is None:
        col = step
    else:
        col = tl.multiple_of(tl.where(step < whole, step - (whole - start), step), BLOCK_K)
    return col


@triton.jit
def visible(positions, col, keys, ahead, behind, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr):
    """Which keys of the tile at `col` each query sees."""
    last = tl.minimum(positions + ahead, keys - 1)[:, None] if CAUSAL else keys - 1
    seen = tl.arange(0, BLOCK_K)[None, :] <= last - col
    if behind is not None:
        seen = seen & (tl.arange(0, BLOCK_K)[None, :] >= (positions - behind - col)[:, None])
    return seen


# Skipping the tiles that a mask or segments empty. A row of a TileList has two counts and then the tiles'
# first positions: those that hide nothing run down from its middle, and the others up from there.


@triton.jit
def segment_ids(ids, ids_batch, batch, places, length, INDEX: tl.constexpr):
    return tl.load(ids + tl.cast(batch, INDEX) * ids_batch + places, places < length, other=-1)


@jit_with_groups
def listed_tiles(listed: TileList, batch, head, tile, INDEX: tl.constexpr):
    """Where the positions start, how many of those tiles hide nothing, and how many there are."""
    row = listed.base + tl.cast(batch, INDEX) * listed.batch + tl.cast(head, INDEX) * listed.head
    row += tl.cast(tile, INDEX) * listed.tile
    whole = tl.load(row)
    return row + (listed.tile // 2 + 1 - whole), whole, whole + tl.load(row + 1)


@triton.jit
def _span_of_segments(own, others, others_batch, batch, begin, end, INDEX: tl.constexpr):
    """Narrows a range to the positions whose segment lies between the least and the largest of `own`."""
    least, most = tl.min(tl.where(own < 0, 2**30, own)), tl.max(own)
    first = end
    last = begin
    for searched in range(begin, end, _SEARCHED * 4):
        places = searched + tl.arange(0, _SEARCHED * 4)
        ids = segment_ids(others, others_batch, batch, places, end, INDEX)
        near = (ids >= least) & (ids <= most)
        first = tl.minimum(first, tl.min(tl.where(near, places, end)))
        last = tl.maximum(last, tl.max(tl.where(near, places + 1, 0)))
    return first, last


@jit_with_groups(do_not_specialize=[*UNSPECIALISED, "tiles", "group"])
def list_tiles(
    listed: TileList, mask: Mask, segments: Segments, window: Window,
    heads, group, tiles, queries, keys, first_program,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BY_KEYS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program lists what one tile of queries, or BY_KEYS of keys, sees in any of `group` heads."""
    program = first_program + tl.program_id(0)
    batch, head, tile = program // tiles // heads, program // tiles % heads, program % tiles
    OWNED: tl.constexpr = BLOCK_K if BY_KEYS else BLOCK_Q
    WALKED: tl.constexpr = BLOCK_Q if BY_KEYS else BLOCK_K
    own = tile * OWNED
    shift = 0 if window.offset is None else window.offset
    ahead = 0 if window.right is None else window.right
    begin = tl.cast(0, tl.int32)
    end = tl.cast(queries if BY_KEYS else keys, tl.int32)
    if window.CAUSAL:
        if BY_KEYS:
            begin = tl.maximum(own - shift - ahead, 0)
        else:
            end = tl.minimum(own + OWNED + shift + ahead, end)
    if window.left is not None:
        if BY_KEYS:
            end = tl.minimum(own + OWNED - shift + window.left, end)
        else:
            begin = tl.maximum(own + shift - window.left, 0)
    if segments.q is not None:
        if BY_KEYS:
            ids = segment_ids(segments.k, segments.k_batch, batch, own + tl.arange(0, OWNED), keys, INDEX)
            begin, end = _span_of_segments(ids, segments.q, segments.q_batch, batch, begin, end, INDEX)
        else:
            ids = segment_ids(segments.q, segments.q_batch, batch, own + tl.arange(0, OWNED), queries, INDEX)
            begin, end = _span_of_segments(ids, segments.k, segments.k_batch, batch, begin, end, INDEX)

    counts = listed.base + program.to(INDEX) * listed.tile
    middle = counts + (listed.tile // 2 + 1)
    whole = 0
    edges = 0
    for at in range(begin // WALKED * WALKED, end, WALKED):
        row, col = at if BY_KEYS else own, own if BY_KEYS else at
        rows = row + tl.arange(0, BLOCK_Q)
        inside = (rows < queries)[:, None]
        seen = visible(rows + shift, col, keys, ahead, window.left, BLOCK_K, window.CAUSAL) & inside
        if segments.q is not None:
            q_ids = segment_ids(segments.q, segments.q_batch, batch, rows, queries, INDEX)
            k_ids = segment_ids(segments.k, segments.k_batch, batch, col + tl.arange(0, BLOCK_K), keys, INDEX)
            seen = seen & same_segment(q_ids[:, None], k_ids[None, :])
        count = 0
        for member in range(group):
            allowed = seen
            if mask.base is not None:
                start = (
                    mask.base + batch.to(INDEX) * mask.batch + (head * group + member).to(INDEX) * mask.head
                )
                bits = load_tile(start, row, col, queries, keys, mask.row, mask.col, BLOCK_Q, BLOCK_K, INDEX)
                allowed = seen & (bits != 0)
            count += tl.sum(allowed.to(tl.int32))
        is_whole = count == group * tl.minimum(queries - row, BLOCK_Q) * BLOCK_K
        tl.store(middle + tl.where(is_whole, -1 - whole, edges), at, count > 0)
        whole += ((count > 0) & is_whole).to(tl.int32)
        edges += ((count > 0) & (is_whole == 0)).to(tl.int32)
    tl.store(middle + edges, 0)  # For a loop that must take one step.
    tl.store(counts, whole)
    tl.store(counts + 1, edges)


@triton.jit
def same_segment(q_ids, k_ids):
    return (q_ids == k_ids) & (q_ids >= 0)


# Finding a packed sequence's rows, and a paged one's blocks. No value in a table causes a stray access.
#
# The rows before the first sequence count as sequence -1, and those after the last as one more. Neither meets
# any row of the other side, so their results and gradients are zeros.


@triton.jit
def count_tiles(rows, sequences, BLOCK: tl.constexpr):
    """Packed sequences get a spare tile each, so that the count does not depend on their lengths."""
    return tl.cdiv(rows, BLOCK) if sequences is None else rows // BLOCK + sequences + 2


@triton.jit
def _span(starts, sequence, sequences, total):
    first = clamp(tl.load(starts + tl.maximum(sequence, 0)), 0, total).to(tl.int32)
    end = clamp(tl.load(starts + tl.minimum(sequence + 1, sequences)), 0, total).to(tl.int32)
    first = tl.where(sequence < 0, 0, first)
    return first, tl.maximum(tl.where(sequence < sequences, end, total) - first, 0)


@triton.jit
def find_sequence(starts, tile, sequences, total, PACK: tl.constexpr, BLOCK: tl.constexpr):
    """The sequence that a tile belongs to, its first row and its length, and the tile's place in it."""
    sequence = -1
    for searched in range(0, sequences + 1, _SEARCHED):
        index = searched + tl.arange(0, _SEARCHED)
        firsts = clamp(tl.load(starts + index, index <= sequences, other=0), 0, total).to(tl.int32)
        sequence += tl.sum(((firsts * PACK // BLOCK + index < tile) & (index <= sequences)).to(tl.int32))
    first, length = _span(starts, sequence, sequences, total)
    return sequence, first, length, tl.maximum(tile - (first * PACK // BLOCK + sequence + 1), 0)


@triton.jit
def other_side(starts, lengths, sequence, sequences, total, wanted):
    """The first row and the count of the rows that a sequence's tile meets; none unless it is `wanted`."""
    real = clamp(sequence, 0, sequences - 1)
    if starts is None:
        first = 0
        length = clamp(tl.load(lengths + real), 0, total).to(tl.int32)
    else:
        first, length = _span(starts, real, sequences, total)
    return real, first, tl.where(wanted & (real == sequence), length, 0)


@triton.jit(do_not_specialize=["sequences", "queries", "keys", "pages", "left", "table_row", "first_program"])
def check_sequences(
    q_starts, k_starts, k_lengths, table, sequences, queries, keys, pages, left, table_row, first_program,
    PAGE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Reports what the attention kernels clamp. An assertion there would serialise their products.

    A program owns ROWS sequences and, if there is a table, COLS of its columns.
    """
    program = first_program + tl.program_id(0)
    row_tiles = tl.cdiv(sequences, ROWS)
    sequence = program % row_tiles * ROWS + tl.arange(0, ROWS)
    live = sequence < sequences
    query_count, rises = checked_span(q_starts + sequence, live, queries)
    tl.device_assert(rises, "cu_seqlens_q must rise from 0 to at most the number of queries")
    if table is None:
        _, rises = checked_span(k_starts + sequence, live, keys)
        tl.device_assert(rises, "cu_seqlens_k must rise from 0 to at most the number of keys")
    else:
        length = tl.load(k_lengths + sequence, live & (query_count > 0), other=0)
        tl.device_assert((length >= 0) & (length <= keys), "a sequence's keys do not fit its block_table")
        column = program // row_tiles * COLS + tl.arange(0, COLS)[None, :]
        read = column * PAGE < clamp(length, 0, keys)[:, None]
        if left is not None:  # Pages behind the window may have been given up.
            read = read & ((column + 1) * PAGE > (length - query_count - left)[:, None])
        page = tl.load(table + sequence.to(tl.int64)[:, None] * table_row + column, read, other=0)
        held = (page >= 0) & (page < pages)
        tl.device_assert(held | (read == 0), "block_table names a block outside the cache")


@jit_with_groups
def find_pages(pages: Pages, cols, keys):
    """The page that holds each key, its place there, and whether there is such a key and such a page."""
    page = tl.load(pages.table + cols // pages.SIZE, cols < keys, other=0)
    return page, cols % pages.SIZE, (cols < keys) & ((page >= 0) & (page < pages.total))


# Where a user's hooks are called. `Hooks.bind` puts them in place of the next four functions.
#
# A hook also runs on hidden and padded places, where it may give anything. None of that reaches a result.


@triton.jit
def score_mod(score, batch, head, q_idx, kv_idx):
    return score


@triton.jit
def score_mod_grad(score, batch, head, q_idx, kv_idx):
    return 1.0


@triton.jit
def mask_mod(batch, head, q_idx, kv_idx):
    return True


@triton.jit
def prob_mod(batch, head, q_idx, kv_idx):
    return 1.0


@jit_with_groups
def hooked_scores(scores, scoring: Scoring, batch, head, positions, cols):
    if scoring.SCORE_MOD:
        scores, _ = tl.broadcast(tl.cast(score_mod(scores, batch, head, positions, cols), tl.float32), scores)
    if scoring.MASK_MOD:
        scores = tl.where(mask_mod(batch, head, positions, cols), scores, float("-inf"))
    return scores


@triton.jit
def times_prob_mod(x, p, batch, head, positions, cols):
    return tl.where(p == 0, 0.0, x * tl.cast(prob_mod(batch, head, positions, cols), tl.float32))


@triton.jit
def times_score_mod_grad(ds, scores, batch, head, positions, cols):
    factor = tl.cast(score_mod_grad(scores, batch, head, positions, cols), tl.float32)
    return tl.where(ds == 0, 0.0, ds * factor)
