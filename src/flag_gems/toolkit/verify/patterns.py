"""What the failures have in common, and what that usually means."""

from collections.abc import Callable, Sequence

from flag_gems.toolkit.verify.outcomes import Outcome
from flag_gems.toolkit.verify.trials import Trial

_TRAITS: dict[str, Callable[[Trial], bool]] = {
    "only strided input: the kernel assumes a stride that the planner does not require": lambda trial: (
        trial.variation.layout in ("strided", "transposed", "broadcast")
    ),
    "only unaligned input: the kernel assumes that addresses are multiples of 16": lambda trial: (
        trial.variation.layout == "unaligned"
    ),
    "only half precision: compute in float32, and round once, at the store": lambda trial: (
        trial.dtype in ("float16", "bfloat16")
    ),
    "only large values: something overflows on the way to the result": lambda trial: (
        trial.variation.values == "large"
    ),
    "only boundary values: try zeros, 1 and -1, and the smallest and largest numbers": lambda trial: (
        trial.variation.values == "boundary"
    ),
    "only NaN and infinities: tl.max and tl.maximum drop NaN, and 0 * inf makes one": lambda trial: (
        trial.variation.values == "non-finite"
    ),
    "only empty tensors": lambda trial: not all(x.numel for x in trial.variation.tensors),
}
_LAST_TILE = "only the last tile: check the masks, `other=`, and that the grid is rounded up"
_UNWRITTEN = "output is left unwritten: check the grid's size and the store's mask"


def patterns(outcomes: Sequence[Outcome]) -> list[str]:
    failed = [each for each in outcomes if each.failed]
    if not failed:
        return []
    found = [
        text
        for text, has in _TRAITS.items()
        if all(has(each.trial) for each in failed) and not all(has(each.trial) for each in outcomes)
    ]
    wrong = [x for each in failed for x in each.comparisons if x.mismatches]
    # A result with no right tile is no evidence either way.
    if (tiled := [x for x in wrong if x.right_tiles]) and all(x.only_last_tile for x in tiled):
        found.append(_LAST_TILE)
    if any(x.unwritten for x in wrong):
        found.append(_UNWRITTEN)
    return found
