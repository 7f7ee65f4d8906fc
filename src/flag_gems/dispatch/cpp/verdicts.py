"""Learns, from a call that Python handles, what the extension may do with the next one like it.

The first call of each kind takes the same path as without the C++ layer, so the two cannot disagree. If it
came down to one plan or one refusal, that is the verdict.
"""

import collections
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flag_gems.dispatch.cpp.extension import native
from flag_gems.functional.tracing import hidden_from_dynamo
from flag_gems.runtime.engine import Refusal
from flag_gems.runtime.program import Action
from flag_gems.runtime.registry import Op

Front = Callable[[list[Any], bool], tuple[Any, Any]]
"""From every argument of a schema, and whether a verdict is wanted, to the results and the verdict."""


@dataclass
class _LookUp:
    op: Op
    entry: Action | Refusal
    slots: list[Any]
    results: Any = None


class _Watch(threading.local):
    seen: list[_LookUp] | None = None


_watch = _Watch()
_tallies: dict[tuple[Op, str | None], Any] = collections.defaultdict(lambda: native().Tally())
"""By op and the reason for declining."""


def collect_counts() -> None:
    for (op, reason), tally in list(_tallies.items()):
        if calls := tally.take():
            if reason is None:
                op.counter.triton += calls
            else:
                op.counter.reasons[reason] += calls


def watched(op: Op, entry: Action | Refusal, slots: list[Any]) -> Action | Refusal:
    """Notes a look-up in the plan cache, and what its program goes on to return."""
    if _watch.seen is None:
        return entry
    look_up = _LookUp(op, entry, slots.copy())
    _watch.seen.append(look_up)
    if isinstance(entry, Refusal):
        return entry

    def program(slots: list[Any]) -> Any:
        look_up.results = entry(slots)
        return look_up.results

    return program


def front(handle: Callable[..., Any], schema: Any, composite: bool) -> Front:
    """`handle` takes the schema's arguments, and returns NotImplemented to decline."""
    keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]
    positional = len(schema.arguments) - len(keywords)

    @hidden_from_dynamo
    def run(values: list[Any], wants_verdict: bool) -> tuple[Any, Any]:
        seen: list[_LookUp] = []
        outer, _watch.seen = _watch.seen, seen if wants_verdict else None
        try:
            results = handle(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))
        finally:
            _watch.seen = outer
        return results, _verdict(seen[0], values, results, composite) if len(seen) == 1 else None

    return run


def _verdict(look_up: _LookUp, values: Sequence[Any], results: Any, composite: bool) -> Any:
    cpp, op, entry = native(), look_up.op, look_up.entry
    if isinstance(entry, Refusal):
        declined = results is NotImplemented
        return cpp.Verdict.decline(_tallies[op, entry.reason], entry.by_policy) if declined else None
    if not isinstance(entry, cpp.Program):
        return None
    shortcut = _shortcut(look_up, values, results) if composite else None
    return cpp.Verdict.replay(_tallies[op, None], entry, shortcut) if shortcut or not composite else None


def _shortcut(look_up: _LookUp, values: Sequence[Any], result: Any) -> Any:
    """If the composite passed its own tensors to the program, and returned an output with no gradient."""
    if not isinstance(result, Tensor) or result.requires_grad:
        return None
    tensors = [id(value) for value in values if isinstance(value, Tensor)]
    outputs = list(map(id, look_up.results if isinstance(look_up.results, tuple) else [look_up.results]))
    given = (id(slot) in tensors for slot in look_up.slots if isinstance(slot, Tensor))
    if id(result) not in outputs or not all(given):
        return None
    inputs = [tensors.index(id(slot)) if isinstance(slot, Tensor) else (slot,) for slot in look_up.slots]
    return native().Shortcut(inputs, outputs.index(id(result)))
