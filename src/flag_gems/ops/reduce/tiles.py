"""Shares rows out among programs: the tile, and how many ways each row is split."""

from dataclasses import dataclass
from typing import Any

from flag_gems.backends import Target
from flag_gems.ops.reduce.rows import Rows
from flag_gems.ops.tile.sizes import ceil_div, gather_cost, power_of_two

_RESIDENT = 8
"""Programs of four warps that a multiprocessor needs to keep its memory busy."""
_LEAST_SPAN = 4
"""Steps of each program, below which a split costs more in its second launch than it saves."""
_COLUMN_BYTES = 256
"""Of a tile's contiguous side, when rows are columns: two cache lines."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    block: int
    axis: int
    """The tile's dimension that runs along a row. The other way round, its last one is still contiguous."""
    tiles: int
    steps: int
    """Blocks in a whole row."""
    span: int
    """Blocks for one program."""
    ragged: bool

    @property
    def splits(self) -> int:
        return max(1, ceil_div(self.steps, self.span))

    @property
    def programs(self) -> int:
        return self.tiles * self.splits

    @property
    def arguments(self) -> dict[str, Any]:
        constants = {"ROWS": self.rows, "BLOCK": self.block, "AXIS": self.axis, "RAGGED": self.ragged}
        return {"steps": self.steps, "span": self.span, **constants}


def choose_tiling(rows: Rows, state_bytes: int, target: Target, may_split: bool = True) -> Tiling:
    """`state_bytes` is what a kernel keeps for each lane of its tile."""
    elements = _elements(rows, state_bytes, target)
    has_warps = target.tiles not in ("interpreter", "cube")
    busy = target.processors * (_RESIDENT if has_warps else 1)
    across = 1
    if rows.are_columns:
        # With columns to spare, each thread takes its own, and none has to exchange anything at the end.
        spare = power_of_two(rows.count // busy // 2, most=max(elements // 4, 1))
        across = power_of_two(rows.count, most=max(_COLUMN_BYTES // rows.x.dtype.itemsize, spare))
    block = power_of_two(rows.length, most=max(elements // across, 1))
    height = power_of_two(rows.count, most=elements // block)
    tiles, steps = ceil_div(rows.count, height), rows.runs * ceil_div(rows.length, block)

    splits = max(1, min(busy // tiles, steps // _LEAST_SPAN)) if may_split else 1
    ragged = has_warps and rows.count == 1 and rows.length > block and rows.length % 16 != 0
    span = max(1, ceil_div(steps, splits))
    return Tiling(height, block, int(not rows.are_columns), tiles, steps, span, ragged)


def _elements(rows: Rows, state_bytes: int, target: Target) -> int:
    if target.tiles == "interpreter":
        return target.max_block
    if target.tiles == "cube":
        apart = rows.gathered or rows.x.shape[1] > 1 or rows.length < 16
        return target.max_block * 2 // power_of_two(state_bytes) // (gather_cost(target) if apart else 1)
    # Four warps, with up to 48 registers of state a thread. Narrow loads need an address for each element.
    per_thread = min(power_of_two(192 // state_bytes + 1) // 2, 32 if _vectorised(rows) else 16)
    per_thread = min(per_thread, 64 // rows.x.dtype.itemsize)
    return min(4 * target.warp_size * per_thread, target.max_block)


def _vectorised(rows: Rows) -> bool:
    x = rows.x
    steps = (size if stride == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True))
    return x.aligned and not rows.gathered and all(step % 16 == 0 for step in steps)
