"""Chooses how much of a list one program, and one launch, takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flag_gems.backends import Target
from flag_gems.ops.tile.sizes import ceil_div, power_of_two
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import TensorSpec


@dataclass(frozen=True)
class ChunkVariant:
    """A program walks one chunk of one tensor: whole blocks unmasked, then what is left in masked tails."""

    block: int
    tail: int
    blocks: int
    """In a chunk."""
    warps: int = 4
    longest: int = 2**30
    """A longer tensor is cut into pieces, so that every index has 32 bits."""

    def programs(self, size: int) -> int:
        return ceil_div(size, self.block * self.blocks)

    def pieces(self, size: int) -> Iterator[tuple[int, int]]:
        """The start and the length of each."""
        return ((start, min(self.longest, size - start)) for start in range(0, size, self.longest))

    @property
    def arguments(self) -> dict[str, Any]:
        return {"blocks": self.blocks, "BLOCK": self.block, "TAIL": self.tail}


def most_tensors(target: Target) -> int:
    """In one launch. The interpreter pays for each argument, spare ones too."""
    return 4 if target.tiles == "interpreter" else 64


def choose_variant(ctx: Context, tensors: Sequence[TensorSpec], vectors: int = 2) -> ChunkVariant:
    """Each thread moves `vectors` times 16 bytes of each of its tensors at once."""
    target, sizes = ctx.target, [x.numel for x in tensors]
    itemsize = max(x.dtype.itemsize for x in tensors)
    if target.tiles == "interpreter":
        block = tail = power_of_two(max(sizes), most=target.max_block)
    elif target.tiles == "cube":
        block = tail = target.max_block * vectors // max(4, itemsize)
    else:
        threads = 4 * target.warp_size
        block, tail = threads * vectors * 16 // max(2, itemsize), threads
    # Longer chunks share the cost of finding the tensor, but must leave many programs for each processor.
    blocks = sum(sizes) // (block * target.processors * 64)
    default = ChunkVariant(block, tail, power_of_two(blocks, 4, 256 if target.tiles == "cube" else 16))
    shape_class = f"{itemsize * 8}bit tensors{power_of_two(len(sizes))} elements{power_of_two(sum(sizes))}"
    return ctx.choose(shape_class, default, lambda: _candidates(default))


def _candidates(default: ChunkVariant) -> Iterator[ChunkVariant]:
    for blocks in dict.fromkeys((default.blocks, 4, 32)):
        yield replace(default, blocks=blocks)
        yield replace(default, blocks=blocks, block=default.block * 2)
        yield replace(default, blocks=blocks, block=default.block * 2, warps=8)
