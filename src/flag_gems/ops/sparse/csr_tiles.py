"""Tiles for a CSR product. They are reasoned from register counts, not measured."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from flag_gems.backends import Target
from flag_gems.ops.tile.sizes import ceil_div, power_of_two


@dataclass(frozen=True)
class CsrVariant:
    rows: int
    lanes: int
    """Entries of one row that are read at once."""
    cols: int
    chunk: int
    """A power of two, and at least `lanes`."""


def default_variant(rows: int, depth: int, width: int, entries: int, target: Target) -> CsrVariant:
    # The longest row walks two chunks and then depth / chunk sums, which this about balances.
    chunk = power_of_two(math.isqrt(depth) // 2, 64, 1024)
    if target.tiles == "interpreter":
        cols = power_of_two(width, most=128)
        return CsrVariant(power_of_two(rows, most=max(target.max_block // 64 // cols, 1)), 64, cols, chunk)
    if target.tiles == "cube":
        cols = power_of_two(width, most=64)
        return CsrVariant(max(16 // cols, 2), 8, cols, chunk)
    cols = power_of_two(width, most=128)
    lanes = power_of_two(ceil_div(entries, max(rows, 1)), 4, max(32 // cols, 4))
    per_thread = 4 if cols < 8 else 16
    return CsrVariant(4 * target.warp_size * per_thread // (lanes * cols), lanes, cols, chunk)


def candidates(default: CsrVariant) -> Iterator[CsrVariant]:
    yield default
    for lanes in (default.lanes // 2, min(default.lanes * 2, 64)):
        yield replace(default, lanes=lanes, rows=ceil_div(default.rows * default.lanes, lanes))
    yield replace(default, rows=ceil_div(default.rows, 2))
    yield replace(default, chunk=max(default.chunk // 4, 64))
