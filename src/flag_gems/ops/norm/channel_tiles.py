"""Chooses the tile of (channels, columns) for `channel_kernels`, and how many programs share a statistic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from flag_gems.backends import Target
from flag_gems.ops.tile.sizes import ceil_div, gather_cost, power_of_two, warps_for
from flag_gems.runtime.specs import TensorSpec


@dataclass(frozen=True)
class ChannelVariant:
    rows: int
    block: int
    warps: int
    splits: int
    """Programs that share one channel of one statistic."""


@dataclass(frozen=True)
class Problem:
    samples: int
    channels: int
    width: int
    itemsize: int
    pooled: bool
    interleaved: bool
    """Whether it is channels that are adjacent in memory."""
    vectorised: bool
    gathered: bool
    """Whether some tensor's columns are not adjacent."""

    @property
    def shape_class(self) -> str:
        access = (" channels-last" if self.interleaved else "") + ("" if self.vectorised else " unaligned")
        samples, channels, width = map(power_of_two, (self.samples, self.channels, self.width))
        return f"{self.itemsize * 8}bit{access} samples{samples} channels{channels} width{width}"


def problem_of(x: TensorSpec, tensors: Sequence[TensorSpec], pooled: bool) -> Problem:
    samples, channels, width = x.shape
    interleaved = channels > 1 and x.strides[1] == 1
    along, across = (1, 2) if interleaved else (2, 1)
    vectorised = x.shape[along] % 16 == 0 and all(
        t.aligned and t.strides[along] == 1 and t.strides[0] % 16 == t.strides[across] % 16 == 0
        for t in tensors
    )
    gathered = any(t.strides[2] != 1 for t in tensors)
    return Problem(samples, channels, width, x.dtype.itemsize, pooled, interleaved, vectorised, gathered)


def default_variant(problem: Problem, target: Target) -> ChannelVariant:
    roomy = target.tiles in ("interpreter", "cube")
    tile = target.max_block // 2 if roomy else min(target.max_block // 2, 2048)
    tile //= (1 if problem.vectorised else 2) * (2 if problem.itemsize == 8 else 1)
    tile //= gather_cost(target) if problem.gathered else 1
    # A short run along memory is enough for whole lines, and wastes less of an odd size than a long one.
    if problem.interleaved:
        block = power_of_two(problem.width, most=tile // power_of_two(problem.channels, most=64))
    elif problem.width >= tile // 4 and not roomy:
        block = tile = tile // 4  # One warp for one channel: its statistics are scalars, and nothing waits.
    else:
        block = power_of_two(problem.width, most=max(tile // power_of_two(problem.channels), tile // 8))
    rows = power_of_two(problem.channels, most=tile // block)
    programs = ceil_div(problem.channels, rows) * (1 if problem.pooled else problem.samples)
    warps = warps_for(rows * block, 16 if problem.vectorised else 8, target.warp_size)
    # No more programs than run at once, since a second wave of a few would leave the chip idle.
    resident = target.processors * (1 if roomy else 768 // (warps * target.warp_size))
    return ChannelVariant(
        rows, block, warps, 1 if target.tiles == "interpreter" else max(1, resident // programs)
    )


def candidates(problem: Problem, target: Target) -> Iterator[ChannelVariant]:
    default = default_variant(problem, target)
    yield default
    yield replace(default, warps=default.warps * 2)
    yield replace(default, block=default.block * 2, warps=default.warps * 2)
    for splits in (ceil_div(default.splits, 2), default.splits * 4):
        yield replace(default, splits=splits)
