# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the forward and backward kernels share: their options, scoring a tile, and dropout."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.ops.attention.growth import GROWING_STRIDE_UNIT
from flag_gems.runtime.math_library import libdevice
from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.tile_kernels import grouped_tile

SEARCHED = tl.constexpr(256)
STRIDE_UNIT = tl.constexpr(GROWING_STRIDE_UNIT)
LOG2_E = tl.constexpr(1.4426950408889634)
UNSPECIALISED = (
    "batches", "heads", "swizzle", "first_program", "dropout_threshold", "window_offset", "window_right",
    "window_left", "packing_sequences", "scoring_slopes_batch", "listed_batch", "listed_head", "listed_tile",
)  # fmt: skip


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
    WIDENS_FIRST: tl.constexpr = None


class Descales(NamedTuple):
    """What an FP8 cache's keys and values are multiplied by, for each sequence and each of their heads."""

    k: Any = None
    k_sequence: int | None = None
    k_head: int | None = None
    v: Any = None
    v_sequence: int | None = None
    v_head: int | None = None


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
def locate(program, batches, heads, tiles, swizzle):
    """The batch, head and tile of a program. `swizzle` heads run together, each at the same tile."""
    head, tile = grouped_tile(program, batches * heads, tiles, swizzle)
    return head // heads, head % heads, tile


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
        # A masked call has keys. Unless ptxas can tell that the loop runs, it serialises the matmuls.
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
