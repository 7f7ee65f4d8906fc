"""One op's outcomes, as the plain data that `flaggems verify` prints."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from flag_gems.toolkit.verify.outcomes import Outcome
from flag_gems.toolkit.verify.trials import Skipped, Trial

# What the failures have in common, and what that usually means.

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


def op_report(name: str, results: Sequence[Outcome | Skipped]) -> dict[str, Any]:
    """It is not `ok` if no element was compared."""
    outcomes = [each for each in results if isinstance(each, Outcome)]
    failed = [each for each in outcomes if each.failed]
    dtypes = dict.fromkeys(each.trial.dtype for each in outcomes)
    return {
        "op": name,
        "ok": any(each.comparisons for each in outcomes) and not failed,
        "dtypes": {x: _summary([each for each in outcomes if each.trial.dtype == x]) for x in dtypes},
        "patterns": patterns(outcomes),
        "failures": [
            {
                "call": str(each.trial),
                "faults": each.faults,
                "results": [asdict(x) for x in each.comparisons if x.mismatches],
            }
            for each in sorted(failed, key=_most_telling_first)
        ],
        "skipped": dict(collections.Counter(each.reason for each in results if isinstance(each, Skipped))),
    }


def _most_telling_first(outcome: Outcome) -> tuple[bool, bool]:
    """Plain values, with some tiles right and some wrong, say the most."""
    return outcome.trial.variation.values != "ordinary", not any(x.right_tiles for x in outcome.comparisons)


def _summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    compared = [x for each in outcomes for x in each.comparisons]
    # An absolute error of values near a dtype's limit would hide all the others.
    plain = [x for each in outcomes if each.trial.variation.values == "ordinary" for x in each.comparisons]
    worst = max(plain, key=lambda x: x.max_error, default=None)
    return {
        "calls": len(outcomes),
        "failed": sum(each.failed for each in outcomes),
        "elements": sum(x.elements for x in compared),
        "mismatches": sum(x.mismatches for x in compared),
        "max_error": worst.max_error if worst else 0.0,
        "mean_error": sum(x.mean_error * x.elements for x in plain) / max(sum(x.elements for x in plain), 1),
        "worst": worst and asdict(worst.worst),
    }
