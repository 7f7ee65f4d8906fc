"""The tile of a kernel whose lanes each fold a run of rows into one."""

from dataclasses import dataclass
from typing import Any

from flag_gems.backends import Target
from flag_gems.ops.tile.sizes import ceil_div, gather_cost, power_of_two
from flag_gems.runtime.specs import ALIGNMENT, TensorSpec


@dataclass(frozen=True)
class RunTile:
    rows: int
    cols: int
    unroll: int
    """Rows that a lane asks for at once, to hide the latency of index, then row."""
    programs: int

    @property
    def constants(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "COLS": self.cols, "UNROLL": self.unroll}


def run_tile(runs: int, matrix: TensorSpec, target: Target, usually_long: bool = False) -> RunTile:
    """`matrix` holds the rows to fold. The sizes are reasoned, not measured."""
    width, unroll = matrix.shape[1], 1
    if target.tiles == "interpreter":
        cols = power_of_two(width, most=target.max_block)
        rows = power_of_two(runs, most=target.max_block // cols)
    elif target.tiles == "cube":
        # Never one row, whose index would be a tensor of one element.
        elements = target.max_block // 2 // (1 if matrix.strides[1] == 1 else gather_cost(target))
        cols = power_of_two(width, most=elements // 2)
        rows = min(elements // cols, 128)
    else:
        # Four warps whose threads move 16 bytes each. A tile waits for its longest run, so it has few.
        threads, unroll = 4 * target.warp_size, 8 if usually_long else 4
        if not (matrix.aligned and matrix.strides[1] == 1):
            unroll = 2  # Each element then takes a register and an address of its own.
        per_thread = min(power_of_two(width), ALIGNMENT // max(matrix.dtype.itemsize, 2))
        cols = power_of_two(width, most=threads * per_thread)
        rows = threads * per_thread // cols
    return RunTile(rows, cols, unroll, ceil_div(runs, rows) * ceil_div(width, cols))
