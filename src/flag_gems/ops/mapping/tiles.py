"""Orders and merges the dimensions of a map, and chooses the tile that one program owns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flag_gems.backends import Target
from flag_gems.ops.tile.sizes import ceil_div, gather_cost, power_of_two

Steps = tuple[int, ...]


@dataclass(frozen=True)
class Walk:
    """A shape, outermost dimension first, and how each operand moves along it."""

    shape: Steps
    steps: tuple[Steps, ...]

    def permuted(self, dims: Sequence[int]) -> "Walk":
        return Walk(
            tuple(self.shape[dim] for dim in dims),
            tuple(tuple(own[dim] for dim in dims) for own in self.steps),
        )


def shortest_walk(shape: Steps, steps: Sequence[Steps]) -> Walk:
    """In the memory order of the first operand, with the dimensions merged that all of them allow."""
    moving = [dim for dim, size in enumerate(shape) if size > 1]
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in steps]
    for dim in sorted(moving, key=lambda dim: -abs(steps[0][dim]) if steps[0][dim] else -math.inf):
        joins = sizes and all(
            kept[-1] == own[dim] * shape[dim] for kept, own in zip(merged, steps, strict=True)
        )
        sizes.append(shape[dim] * (sizes.pop() if joins else 1))
        for kept, own in zip(merged, steps, strict=True):
            kept[len(sizes) - 1 :] = [own[dim]]
    return Walk(tuple(sizes), tuple(map(tuple, merged))) if sizes else Walk((1,), ((1,),) * len(steps))


@dataclass(frozen=True)
class Tiling:
    """Columns run along the last dimension, and rows along the `row_dims` before it, as if they were one.

    The dimensions before those follow from the program's number.
    """

    walk: Walk
    cols: int
    rows: int = 1
    row_dims: int = 0
    transposing: bool = False
    """Whether some tensor is contiguous along the rows."""

    @property
    def row_count(self) -> int:
        return math.prod(self.walk.shape[-1 - self.row_dims : -1])

    @property
    def programs(self) -> int:
        outer = math.prod(self.walk.shape[: -1 - self.row_dims])
        return outer * ceil_div(self.row_count, self.rows) * ceil_div(self.walk.shape[-1], self.cols)


def choose_tiling(
    walk: Walk, accessed: Sequence[Steps], itemsizes: Sequence[int], cost: int, target: Target
) -> Tiling:
    """`accessed` holds the steps of the operands that touch memory."""
    gathered = [own for own in accessed if own[-1] not in (0, 1)]
    elements = max(_elements(itemsizes, bool(gathered), target) // cost, 1)
    *outer, width = walk.shape
    if target.tiles == "interpreter":
        cols = power_of_two(width, most=elements)
        return Tiling(walk, cols, power_of_two(math.prod(outer), most=elements // cols), len(outer))
    if not outer:
        return Tiling(walk, elements)

    across = next((own.index(1) for own in gathered if 1 in own), None)
    if across is not None:
        # A square tile is contiguous for both sides, and the compiler turns it over on chip.
        walk = walk.permuted([*(dim for dim in range(len(outer)) if dim != across), across, len(outer)])
        elements *= 1 if target.tiles == "cube" else 4
        cols = _snug(width, elements // power_of_two(outer[across], most=min(64, elements)))
        return Tiling(walk, cols, elements // cols, row_dims=1, transposing=True)
    # Ascend takes no address from a tensor of one element, which the index of a single row would be.
    cols = _snug(width, max(elements // 2, 1) if target.tiles == "cube" else elements)
    rows = elements // cols
    # Rows of several dimensions cost a division each, so they are for when one leaves the tile too empty.
    return Tiling(walk, cols, rows, row_dims=1 if _wastes_little(outer[-1], rows) else len(outer))


def _elements(itemsizes: Sequence[int], gathered: bool, target: Target) -> int:
    if target.tiles == "interpreter":
        return target.max_block
    if target.tiles == "cube":
        return target.max_block * 2 // max(4, *itemsizes) // (gather_cost(target) if gathered else 1)
    # Four warps, whose threads each move 16 bytes of the narrowest tensor, twice where registers allow.
    per_thread = 4 if gathered else max(16 // min(itemsizes), 32 // max(itemsizes))
    return min(4 * target.warp_size * per_thread, target.max_block)


def _wastes_little(size: int, block: int) -> bool:
    return ceil_div(size, block) * block * 4 <= size * 5


def _snug(width: int, most: int) -> int:
    cols = power_of_two(width, most=most)
    while cols > 32 and not _wastes_little(width, cols):
        cols //= 2
    return cols
