"""Tile sizes for sorting. They are reasoned from register counts, not measured."""

from dataclasses import dataclass

from flag_gems.backends import Target
from flag_gems.ops.tile.sizes import ceil_div, power_of_two, warps_for
from flag_gems.runtime.specs import TensorSpec

LONGEST_RUN = 128
"""Counting costs each element a comparison with its whole run. Past this, a merge is worth its launch."""
_MERGED_RUN = 64
MOST_ROUNDS = 64
"""The most elements worth picking from a row one at a time."""


@dataclass(frozen=True)
class RunTile:
    run: int
    runs: int
    step: int
    """Rivals that each element meets at once."""


def run_tile(x: TensorSpec, target: Target) -> RunTile:
    rows, length = x.shape
    run = power_of_two(length) if length <= LONGEST_RUN else _MERGED_RUN
    if target.tiles == "interpreter":
        runs = power_of_two(rows * ceil_div(length, run), most=max(target.max_block // run // run, 1))
        return RunTile(run, runs, run)
    elements = target.max_block // 16 if target.tiles == "cube" else 4 * target.warp_size * 8
    return RunTile(run, max(elements // run, 1), 1)


def search_block(count: int, target: Target) -> int:
    """Searches wait on memory at every step, so a GPU wants many programs and few of them a thread."""
    if target.tiles == "interpreter":
        return power_of_two(count, most=target.max_block)
    return target.max_block // 16 if target.tiles == "cube" else 4 * target.warp_size * 2


def longest_picked_row(target: Target) -> int:
    return min(4096, target.max_block // 8 if target.tiles == "cube" else target.max_block)


def picking_tile(x: TensorSpec, target: Target) -> tuple[int, int, int]:
    """Rows, columns and warps. A short row stays within one warp, whose reductions need no barrier."""
    rows, block = x.shape[0], power_of_two(x.shape[1])
    if target.tiles == "interpreter":
        return power_of_two(rows, most=max(target.max_block // block, 1)), block, 1
    elements = longest_picked_row(target) if target.tiles == "cube" else 8 * target.warp_size
    return max(elements // block, 1), block, warps_for(block, 8, target.warp_size)
