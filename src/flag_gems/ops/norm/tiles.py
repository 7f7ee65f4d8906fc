"""Chooses how much of a matrix one program of a row-wise kernel holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from flag_gems.backends import Target
from flag_gems.ops.tile.sizes import gather_cost, power_of_two, warps_for


@dataclass(frozen=True)
class RowVariant:
    rows: int
    block: int
    """Columns held at once; a wider row is looped over."""
    warps: int
    programs_per_processor: int = 1
    """For backward, whose programs each keep a running gradient of the weight."""
    stages: int = 1
    """For backward: with so few programs, only loading the next rows early keeps memory busy."""


@dataclass(frozen=True)
class Problem:
    rows: int
    width: int
    itemsize: int
    vectorised: bool
    """Whether rows can be read 16 bytes at a time. Otherwise each element needs an address register."""
    gathered: bool = False
    """Whether some row's elements are not adjacent."""
    backward: bool = False
    cost: int = 1
    """How many times more registers an element takes than in RMSNorm of fp32."""

    @property
    def shape_class(self) -> str:
        access = "" if self.vectorised else " gathered" if self.gathered else " unaligned"
        return f"{self.itemsize * 8}bit{access} rows{power_of_two(self.rows)} width{power_of_two(self.width)}"


def default_variant(problem: Problem, target: Target) -> RowVariant:
    # The limits keep each kernel within its registers on sm_90, as `flaggems audit` shows.
    most = target.max_block // (2 if problem.backward else 1) // (1 if problem.vectorised else 2)
    most //= problem.cost * (gather_cost(target) if problem.gathered else 1)
    block = power_of_two(problem.width)
    if block > most:
        block = most // 2
    tile = most if target.tiles in ("interpreter", "cube") else min(most, 2048)
    rows = max(1, tile // block)
    if target.tiles == "interpreter":
        rows = power_of_two(problem.rows, most=rows)
    warps = warps_for(rows * block, 16 if problem.vectorised else 8, target.warp_size)
    resident = 1 if target.tiles in ("interpreter", "cube") else max(1, 512 // (warps * target.warp_size))
    stages = 1
    if problem.backward and problem.vectorised and target.tiles in ("hopper", "ampere"):
        stage_bytes = 3 * rows * block * problem.itemsize * resident  # Two gradients and x.
        stages = min(3, 1 + target.shared_memory * 7 // 8 // stage_bytes)
    return RowVariant(rows, block, warps, resident, stages)


def candidates(problem: Problem, target: Target) -> Iterator[RowVariant]:
    default = default_variant(problem, target)
    yield default
    yield replace(default, rows=default.rows * 2)
    for warps in (default.warps // 2, default.warps * 2):
        if 1 <= warps * target.warp_size <= 1024:
            yield replace(default, warps=warps)
    if default.block < problem.width:
        yield replace(default, block=default.block * 2)
    if problem.backward:
        yield replace(default, programs_per_processor=default.programs_per_processor * 2)
        yield replace(default, stages=1)
