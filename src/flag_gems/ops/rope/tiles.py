"""Chooses how many tokens and heads one step of the RoPE kernel holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from flag_gems.backends import Target
from flag_gems.ops.tile.sizes import gather_cost, power_of_two, warps_for


@dataclass(frozen=True)
class RopeVariant:
    tokens: int
    heads: int
    warps: int


def default_variant(length: int, heads: int, pairs: int, gathered: bool, target: Target) -> RopeVariant:
    """`heads` is the fewer of q's and k's, so that neither wastes lanes."""
    room = target.max_block // (4 if target.tiles == "cube" else 16)
    tile = max(power_of_two(pairs), room // gather_cost(target) if gathered else room)
    block_heads = power_of_two(heads, most=tile // power_of_two(pairs))
    tokens = tile // power_of_two(pairs) // block_heads
    if length == 1 or target.tiles == "interpreter":
        tokens = power_of_two(length, most=tokens)
    # Eight pairs a thread make each access 16 bytes.
    return RopeVariant(
        tokens, block_heads, warps_for(tokens * block_heads * power_of_two(pairs), 8, target.warp_size)
    )


def candidates(default: RopeVariant) -> Iterator[RopeVariant]:
    yield default
    yield replace(default, tokens=default.tokens * 2)
    yield replace(default, tokens=default.tokens * 2, warps=default.warps * 2)
    if default.tokens > 1 and default.warps > 1:
        yield replace(default, tokens=default.tokens // 2, warps=default.warps // 2)
