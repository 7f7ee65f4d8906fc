# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl

from flag_gems.ops.attention.tile_kernels import LOG2_E, head_start, store_statistics
from flag_gems.ops.tile.kernels import load_tile


@triton.jit(do_not_specialize=["splits", "count", "heads", "queries", "first_program"])
def attention_merge(
    parts, part_log_sums, part_peaks, out, log_sums, peaks, lse, splits, count, heads, queries, first_program,
    out_batch, out_head, out_row,
    V_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr, SPLITS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Weighs the result of each share of the keys by its sum. A program owns one of `count` rows."""
    place = (first_program + tl.program_id(0)).to(INDEX)
    split = tl.arange(0, SPLITS)
    at = split.to(INDEX) * count + place
    log_sum = tl.load(part_log_sums + at, split < splits, other=float("inf"))
    seen = log_sum != float("inf")
    peak = 0.0
    if peaks is not None:
        own = tl.where(seen, tl.load(part_peaks + at, split < splits, other=0), float("-inf"))
        peak = tl.max(own, 0)
        log_sum += (own - peak) * LOG2_E
    log_sum = tl.where(seen, log_sum, float("-inf"))
    largest = tl.max(log_sum, 0)
    weight = tl.where(seen, tl.exp2(log_sum - largest), 0.0)
    total = tl.sum(weight, 0)

    step = tl.cast(count, INDEX) * V_DIM
    tile = load_tile(parts + place * V_DIM, 0, 0, splits, V_DIM, step, 1, SPLITS, BLOCK_V_DIM, INDEX)
    result = tl.sum(tile * weight[:, None], 0) * tl.where(total == 0, 0.0, 1 / total)
    head = place // queries
    out = head_start(out, head // heads, head % heads, out_batch, out_head, INDEX) + place % queries * out_row
    features = tl.arange(0, BLOCK_V_DIM)
    tl.store(out + features, result.to(out.dtype.element_ty), features < V_DIM)
    store_statistics(log_sums, peaks, lse, place, None, largest + tl.log2(total), peak, total == 0)
