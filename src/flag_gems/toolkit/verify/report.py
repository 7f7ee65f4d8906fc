"""One op's outcomes, as the plain data that `flaggems verify` prints."""

import collections
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from flag_gems.toolkit.verify.outcomes import Outcome
from flag_gems.toolkit.verify.patterns import patterns
from flag_gems.toolkit.verify.trials import Skipped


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
