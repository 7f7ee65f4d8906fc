"""Chooses attention's tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from flag_gems.backends import Target
from flag_gems.templates.sizes import SMALLEST_DOT, ceil_div, power_of_two


@dataclass(frozen=True)
class AttentionVariant:
    owned: int
    """Rows that a program owns: queries, but keys when it computes their gradient."""
    walked: int
    """Rows of the other side that it takes at each step."""
    stages: int
    warps: int
    tma: bool = False
    chunk: int = 0
    """Features that a matmul over the head size reads at a time; with 0 the owned rows stay on the chip."""
    apart: bool = False
    """Whether the gradients of k and v get a launch each. One program has no registers for both."""
    shares: int = 0
    """How many programs share the heads that read a tile of keys; with 0 as many as fill the chip."""
    specialised: bool = False
    """Whether it is the Hopper form, whose warps have a job each. Its tiles are fixed."""
    widens_first: bool = False
    """Whether an FP8 cache is widened before it is laid out for the matmuls."""
    copies_pages: bool = False
    """Whether a paged cache is first copied into packed sequences. The other fields are for those."""


SPECIALISED = AttentionVariant(128, 128, stages=2, warps=12, tma=True, specialised=True)


@dataclass(frozen=True)
class Problem:
    heads: int
    """Across the batch."""
    queries: int
    keys: int
    dim: int
    """The larger of the two head sizes, as the matmuls pad it."""
    least_dim: int
    itemsize: int
    exact: bool
    """fp32 that may not be rounded to TF32."""
    causal: bool
    extras: bool
    """A mask, dropout or a change to the scores: one more tile to hold."""
    vectorised: bool
    describable: bool
    backward: bool
    options: tuple[str, ...] = ()
    """Those beyond SDPA's, by name."""
    masked: bool = False
    """Whether a mask is among the extras."""
    allows_specialised: bool = False
    described_page: int = 0
    """A page's rows, if TMA can read it."""
    copied: "Problem | None" = None
    """What it would be on a packed copy of its pages, if one may be made."""

    @property
    def shape_class(self) -> str:
        flags = {
            "exact": self.exact,
            "causal": self.causal,
            "extras": self.extras,
            "unaligned": not self.vectorised,
        }
        named = [name for name, value in {**flags, "tma": self.describable}.items() if value]
        sizes = {"heads": self.heads, "q": self.queries, "k": self.keys}
        sized = [f"{name}{power_of_two(size)}" for name, size in sizes.items()]
        return " ".join([f"{self.itemsize * 8}bit", *named, *self.options, *sized, f"dim{self.dim}"])


CONFIG_FIELDS = ("owned", "walked", "stages", "warps")
"""The fields of a variant that a caller may set."""

FEW_QUERIES = 16
TIMED_GROUP = 4
"""The Hopper form was timed with this many heads of q for each of k. Fewer shorten its backward's walks."""
_MOST_SHARES, _BUSY_ENOUGH, _WAVES_A_SECTION = 8, 0.92, 4
_LEAST_SHARED_ROWS = 2048
"""A program that walks fewer ends before the launches that sum the shares would."""
_MOST_FEATURES_TOGETHER = 192 + 128
_SHORTEST_SHARE, _MOST_SPLITS = 256, 256
_MOST_SHORT_KEYS = 4096

_V = AttentionVariant

# (forward, backward) for 16-bit types, by the largest head size served: the largest tiles that
# `flaggems audit` finds free of spills. Only Hopper's have been timed.
_TILES = {
    "hopper": {
        64: (_V(128, 64, 3, 4), _V(128, 64, 3, 8)),
        128: (_V(128, 128, 3, 8), _V(128, 64, 3, 8)),
        # Two warpgroups split a tile's rows. With 64 rows both would compute every score.
        192: (_V(128, 64, 3, 8), _V(128, 32, 3, 8, apart=True)),
        256: (_V(128, 64, 2, 8), _V(128, 32, 2, 8, apart=True)),
    },
    "ampere": {
        64: (_V(128, 64, 3, 4), _V(128, 32, 3, 8)),
        128: (_V(128, 64, 3, 8), _V(64, 32, 2, 8)),
        256: (_V(64, 32, 2, 8), _V(32, 32, 2, 8)),
    },
    "compact": {
        64: (_V(128, 32, 2, 4), _V(64, 32, 2, 4)),
        128: (_V(64, 32, 2, 4), _V(32, 32, 2, 4)),
        256: (_V(32, 16, 2, 4), _V(32, 16, 1, 8)),
    },
    "cube": {
        128: (_V(64, 64, 1, 4), _V(32, 32, 1, 4)),
        256: (_V(32, 32, 1, 4), _V(16, 16, 1, 4)),
    },
}
# For fp32 and for rows that cannot be loaded 16 bytes at a time, which both cost registers.
_SMALL_TILES = {
    64: (_V(64, 32, 2, 4), _V(32, 32, 2, 4)),
    128: (_V(32, 32, 2, 4), _V(32, 16, 2, 8)),
    256: (_V(32, 16, 1, 8), _V(16, 16, 1, 8)),
}
# Exact fp32 matmuls hold each operand twice, as a rounded part and a remainder.
_CHUNKED_TILES = {
    64: (_V(64, 32, 2, 4, chunk=32), _V(32, 32, 2, 8, chunk=32)),
    128: (_V(32, 32, 2, 8, chunk=32), _V(32, 16, 2, 8, chunk=32)),
    256: (_V(32, 16, 2, 8, chunk=32), _V(16, 16, 2, 8, chunk=32)),
}
# Pages are gathered row by row, which cannot be done in chunks, and is dear in a cube's vector buffer.
_GATHERED_TILE = _V(16, 16, 1, 8)


def specialising_pays(problem: Problem, group: int, width: int) -> bool:
    """Where an H100 timed the Hopper form ahead of the other kernels. `width` is the most keys a query sees.

    Its backward pass lost under windows, and neither pass gained on short documents.
    """
    is_long = min(problem.queries, problem.keys) >= 1024 and problem.heads * problem.queries >= 2**17
    if not (is_long and problem.causal and group >= TIMED_GROUP):
        return False
    if problem.options == ("window",):
        return not problem.backward and problem.dim == 128 and width >= 512
    return not problem.options


def default_variant(problem: Problem, target: Target) -> AttentionVariant:
    largest = largest_variant(problem, target)
    if not target.has_warpgroups or target.has_tensor_memory or problem.itemsize != 2:
        return largest
    if "paged" in problem.options:
        return _hopper_paged(problem, largest) if problem.vectorised else largest
    if not largest.tma or largest.owned == SMALLEST_DOT:
        return largest
    if problem.dim > 128:
        has_room = largest.apart and not (problem.extras or "segments" in problem.options)
        return replace(largest, walked=32, stages=3) if has_room else largest
    return replace((_hopper_backward if problem.backward else _hopper_forward)(problem, largest), tma=True)


# Hopper's rules are fitted to what `flaggems tune` measured on an H100. Mostly one warpgroup with 64 rows
# wins: several such programs share a multiprocessor, so that one's softmax can run beside another's matmul.


def _hopper_forward(problem: Problem, largest: AttentionVariant) -> AttentionVariant:
    if problem.masked:
        return _V(64, 32, 2, 4)
    if problem.dim <= 64 or problem.extras or "segments" in problem.options:
        return _V(64, 64, 2, 4)
    if problem.dim < 128:
        return _V(128, 64, 3, 4)
    return largest if _walks_far(problem) else _V(64, 64, 3, 4)


def _hopper_backward(problem: Problem, largest: AttentionVariant) -> AttentionVariant:
    if problem.masked:
        return _V(64, 64, 2, 4)
    if problem.dim <= 64:
        return _V(64, 32 if problem.causal and "window" not in problem.options else 64, 3, 4)
    if problem.dim <= 80:
        return _V(64, 32, 3, 4)
    if "segments" in problem.options:
        return _V(64, 32, 2, 4)
    if problem.extras:  # Only ALiBi leaves registers for the longer step.
        return _V(128, 64, 4, 8) if problem.options == ("alibi",) else largest
    if problem.dim == 128 and (not problem.causal or _walks_far(problem)):
        return largest
    return _V(64, 64, 2, 4)


def _hopper_paged(problem: Problem, largest: AttentionVariant) -> AttentionVariant:
    fp8, decoding = "fp8" in problem.options, largest.owned == SMALLEST_DOT
    if "latent" in problem.options and decoding:
        return _V(16, 64, 2, 8) if fp8 else _V(16, 32, 2, 4)
    if problem.dim > 128 or problem.extras:
        return largest
    if decoding:
        return _V(16, 128, 3, 4)
    return _V(64, 64, 2, 4) if fp8 else replace(largest, walked=64)


def _walks_far(problem: Problem) -> bool:
    return problem.keys > _MOST_SHORT_KEYS and not {"window", "segments"}.intersection(problem.options)


def largest_variant(problem: Problem, target: Target) -> AttentionVariant:
    if target.sizes_tiles_per_call:
        side = power_of_two(max(problem.queries, problem.keys), SMALLEST_DOT, 512)
        return AttentionVariant(side, side, stages=1, warps=4)
    if "latent" in problem.options and not (problem.itemsize == 4 or target.has_vector_buffer):
        # With 64 rows, each of two warpgroups would hold all the sums. Five stages are two of pages.
        rows = power_of_two(problem.queries, SMALLEST_DOT, 32)
        if target.has_async_copy:
            return _V(rows, 32, 5, 8)
        return replace(_GATHERED_TILE, walked=32) if problem.vectorised else _GATHERED_TILE
    if "paged" in problem.options and (problem.exact or problem.dim > 256 or target.has_vector_buffer):
        return _GATHERED_TILE
    if problem.exact and not target.has_vector_buffer:
        table = _CHUNKED_TILES
    elif problem.itemsize == 4 or not (problem.vectorised or problem.describable):
        table = _SMALL_TILES
    elif target.descriptors and not problem.describable:
        table = _TILES["ampere"]
    else:
        table = _TILES[target.tiles]
    variant = table[min(dim for dim in table if dim >= problem.dim)][problem.backward]
    if variant.apart and problem.dim + problem.least_dim <= _MOST_FEATURES_TOGETHER and not problem.extras:
        variant = replace(variant, apart=False)
    if variant.apart and "window" in problem.options and not problem.extras:
        variant = replace(variant, walked=SMALLEST_DOT)  # A window's second edge takes the last registers.
    if variant.chunk and problem.backward and target.warp_size > 32:
        variant = replace(variant, warps=4)  # As many threads, and each may have twice the registers.
    if variant.chunk and not problem.vectorised:
        variant = replace(variant, walked=SMALLEST_DOT, chunk=SMALLEST_DOT)
    if problem.extras and variant.owned == 128 and variant.warps == 4:
        variant = replace(variant, warps=8)
    elif problem.extras:
        variant = replace(variant, walked=max(variant.walked // 2, SMALLEST_DOT))
    if problem.queries <= SMALLEST_DOT and not problem.backward:
        stages = 2 if variant.walked > 64 else variant.stages
        variant = replace(variant, owned=SMALLEST_DOT, stages=stages, warps=4)
    if "paged" in problem.options and variant.stages > 1:
        # The compiler shares the stages between the table and the pages that it points to.
        variant = replace(variant, stages=2 * variant.stages - 1)
    tma = problem.describable and not variant.chunk
    if problem.causal and not tma and variant.owned * variant.walked * problem.dim >= 2**20:
        # The diagonal's own loop needs a second set of addresses.
        variant = replace(variant, walked=variant.walked // 2)
    return replace(variant, tma=tma)


def candidates(problem: Problem, target: Target) -> Iterator[AttentionVariant]:
    if problem.allows_specialised:
        yield SPECIALISED
    yield default_variant(problem, target)
    largest = largest_variant(problem, target)
    yield largest
    for walked in {max(largest.walked // 2, SMALLEST_DOT), largest.walked, largest.walked * 2}:
        yield replace(largest, walked=walked)
        if not target.sizes_tiles_per_call:
            for stages in (2, 3, 4):
                yield replace(largest, walked=walked, stages=stages)
                yield replace(largest, walked=walked, stages=stages, warps=4)
                yield replace(largest, walked=walked, stages=stages, warps=4, owned=min(largest.owned, 64))
    if "paged" in problem.options and problem.itemsize == 2 and target.descriptors:
        yield from _paged_candidates(problem, target)


def _paged_candidates(problem: Problem, target: Target) -> Iterator[AttentionVariant]:
    """None has been timed. They come last, since a table that lacks their fields takes its first match."""
    default = default_variant(problem, target)
    # A warpgroup's matmul reads shared memory, so there Triton widens first anyway.
    widens = "fp8" in problem.options and default.owned < 64
    for walked in (32, 64, 128):
        for stages in (3, 5):  # The table's loads take half of them.
            variant = replace(default, walked=walked, stages=stages, widens_first=widens)
            variant = replace(variant, warps=4) if default.owned == SMALLEST_DOT else variant
            if widens:
                yield variant
            if problem.described_page and problem.described_page % walked == 0:
                yield replace(variant, tma=True)
    if (copied := problem.copied) and copied.describable:
        tiled = default_variant(copied, target), largest_variant(copied, target)
        yield from (
            replace(x, copies_pages=True) for x in (*tiled, *[SPECIALISED] * copied.allows_specialised)
        )


def block_and_tail(dim: int) -> tuple[int, int]:
    """Powers of two that cover a head. The tail is 0 where it would save nothing."""
    whole = power_of_two(dim, SMALLEST_DOT)
    tail = power_of_two(max(dim - whole // 2, 1), SMALLEST_DOT)
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)


def group_shares(programs: int, group: int, queries: int, is_triangle: bool, target: Target) -> int:
    """The fewest shares of a group's heads that keep the chip busy. Each costs an fp32 copy of k and v."""

    def busy(shares: int) -> float:
        waves = programs * shares / target.processors
        # A triangle's longest program does twice the mean work, and the short ones fill the gaps.
        return min(waves / 2, 1) if is_triangle else waves / math.ceil(waves)

    if target.sizes_tiles_per_call or not programs or group * queries < _LEAST_SHARED_ROWS:
        return 1
    divisors = [shares for shares in range(1, min(group, _MOST_SHARES) + 1) if group % shares == 0]
    return max(divisors, key=lambda shares: min(busy(shares), _BUSY_ENOUGH))


def balanced_swizzle(swizzle: int, heads: int, tiles: int, target: Target) -> int:
    """Heads that run together start with their longest tiles, and need waves of short ones to even out."""
    sections = max(heads // max(swizzle, ceil_div(_WAVES_A_SECTION * target.processors, max(tiles, 1))), 1)
    return ceil_div(heads, sections)


def key_splits(programs: int, queries: int, keys: int, target: Target) -> int:
    """How many programs share a tile's keys: enough for two to a multiprocessor, if the queries are few."""
    if keys <= 4 * queries:
        return 1
    return max(1, min(2 * target.processors // max(programs, 1), keys // _SHORTEST_SHARE, _MOST_SPLITS))
