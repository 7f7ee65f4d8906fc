"""Tile sizes for routing. They are reasoned from register counts, not measured."""

from flag_gems.backends import Target
from flag_gems.ops.tile.sizes import gather_cost, power_of_two


def elements(target: Target) -> int:
    """In one program: on a GPU, 16 bytes of a half type for each thread of four warps."""
    if target.tiles == "interpreter":
        return target.max_block
    return target.max_block // gather_cost(target) if target.tiles == "cube" else 4 * target.warp_size * 8


def longest_row(target: Target) -> int:
    """Ascend's compiler takes no address from a loaded tensor of one element, so its tiles have two rows."""
    return elements(target) // 2 if target.tiles == "cube" else elements(target)


def row_tile(rows: int, width: int, target: Target) -> tuple[int, int]:
    """Rows and columns. On a chip the tile does not depend on `rows`, so a new batch compiles nothing."""
    cols = power_of_two(width, most=longest_row(target))
    most = elements(target) // cols
    return power_of_two(rows, most=most) if target.tiles == "interpreter" else most, cols
