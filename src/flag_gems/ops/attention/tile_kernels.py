# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the forward and backward kernels share: moving a head's rows, scoring a tile, and dropout."""

import triton
import triton.language as tl

from flag_gems.ops.gemm.product_kernels import dot
from flag_gems.ops.tile.kernels import grouped_tile, load_tile, store_tile
from flag_gems.runtime.math_library import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)
UNSPECIALISED = (
    "batches", "heads", "band", "threshold", "first_program", "offset", "right", "left", "sequences",
    "slopes_batch",
)  # fmt: skip


@triton.jit
def locate(program, batches, heads, tiles, band):
    """The batch, head and tile of a program. `band` heads run together, each at the same tile."""
    head, tile = grouped_tile(program, batches * heads, tiles, band)
    return head // heads, head % heads, tile


@triton.jit
def head_start(x, batch, head, x_batch, x_head, INDEX: tl.constexpr):
    return x + tl.cast(batch, INDEX) * x_batch + tl.cast(head, INDEX) * x_head


@triton.jit
def load_rows(
    x, batch, head, row, length, x_batch, x_head, x_row,
    ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """ROWS rows of a head, padded with zeros to BLOCK features. With no strides, x is a descriptor."""
    if x_row is None:
        tile = x.load([batch, head, row, 0]).reshape(ROWS, BLOCK)
    else:
        first = head_start(x, batch, head, x_batch, x_head, INDEX)
        tile = load_tile(first, row, 0, length, DIM if DIM < BLOCK else None, x_row, 1, ROWS, BLOCK, INDEX)
    return tile


@triton.jit
def store_rows(
    x, tile, batch, head, row, length, x_batch, x_head, x_row, DIM: tl.constexpr, INDEX: tl.constexpr
):
    first = head_start(x, batch, head, x_batch, x_head, INDEX)
    store_tile(first, tile, row, 0, length, DIM if DIM < tile.shape[1] else None, x_row, 1, INDEX)


@triton.jit
def _row_pointers(
    x, batch, head, rows, inside, x_batch, x_head, x_row,
    DIM: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    offsets = tl.cast(batch, INDEX) * x_batch + tl.cast(head, INDEX) * x_head + rows.to(INDEX) * x_row
    features = tl.arange(0, BLOCK)[None, :]
    return x + (offsets[:, None] + features), inside[:, None] & (features < DIM)


@triton.jit
def gather_rows(
    x, batch, head, rows, inside, x_batch, x_head, x_row,
    DIM: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """As `load_rows`, where each row may have a batch and a head of its own."""
    pointers, wanted = _row_pointers(x, batch, head, rows, inside, x_batch, x_head, x_row, DIM, BLOCK, INDEX)
    return tl.load(pointers, wanted, other=0)


@triton.jit
def scatter_rows(
    x, tile, batch, head, rows, inside, x_batch, x_head, x_row, DIM: tl.constexpr, INDEX: tl.constexpr
):
    pointers, wanted = _row_pointers(
        x, batch, head, rows, inside, x_batch, x_head, x_row, DIM, tile.shape[1], INDEX
    )
    tl.store(pointers, tile.to(x.dtype.element_ty), wanted)


@triton.jit
def store_statistics(log_sums, peaks, lse, place, inside, log_sum, peak, empty):
    """An infinite log-sum gives a row that saw no key zero weights in backward."""
    tl.store(log_sums + place, tl.where(empty, float("inf"), log_sum), inside)
    natural = log_sum / LOG2_E
    if peaks is not None:
        tl.store(peaks + place, tl.where(empty, 0.0, peak), inside)
        natural += peak
    if lse is not None:
        tl.store(lse + place, tl.where(empty, float("-inf"), natural), inside)


@triton.jit
def chunked_product(
    x, x_first, x_length, x_row, y, y_first, y_length, y_row,
    X_ROWS: tl.constexpr, Y_ROWS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Rows of the head at x times rows of the head at y, reading CHUNK features of both at a time.

    It reads the rows that a program owns again at every step, where holding them would spill.
    """
    product = tl.zeros((X_ROWS, Y_ROWS), tl.float32)
    for col in range(0, DIM, CHUNK):
        a = load_tile(x, x_first, col, x_length, DIM if DIM % CHUNK else None, x_row, 1, X_ROWS, CHUNK, INDEX)
        b = load_tile(y, y_first, col, y_length, DIM if DIM % CHUNK else None, y_row, 1, Y_ROWS, CHUNK, INDEX)
        product = dot(a, tl.trans(b), product, PRECISION)
    return product


@triton.jit
def scaled_scores(
    scores, scale, softcap, slope, positions, cols, NATURAL: tl.constexpr, QUICK_CAP: tl.constexpr
):
    """The scores after the scale, the cap and ALiBi's bias, and the cap's derivative.

    Only NATURAL scores are scaled here. Others are scaled in `weights`, together with the change of base.
    """
    derivative = 1.0
    if softcap is not None:
        if QUICK_CAP:
            ratio = 1 - 2 / (tl.exp2(scores * (scale / softcap * LOG2_E * 2)) + 1)
        else:
            ratio = libdevice.tanh(scores * (scale / softcap))
        scores = ratio * softcap
        derivative = 1 - ratio * ratio
    elif NATURAL:
        scores *= scale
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


@triton.jit
def weights(scores, peak, log_sum, scale, NATURAL: tl.constexpr):
    """The softmax of scores, from what the forward pass kept of their row.

    An additive mask may be so large that adding the row's log-sum to it changes nothing, so NATURAL scores
    keep their peak apart. Otherwise `log_sum` includes it.
    """
    above = scores - peak if NATURAL else scores * (scale * LOG2_E) - log_sum
    # On a chip that sums a transposed tile in another order, a large score may round far above its peak.
    above = tl.where(above > 0, 0.0, above)
    return tl.exp2(above * LOG2_E - log_sum if NATURAL else above)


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
