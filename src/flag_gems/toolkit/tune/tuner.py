"""Works through shape classes until they are done or the budget is spent."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from flag_gems.toolkit.tune.contest import Contest, Outcome
from flag_gems.toolkit.tune.screening import Screen
from flag_gems.toolkit.tune.store import Store
from flag_gems.toolkit.tune.tasks import Task

_AHEAD = 8
"""Shape classes that compile while one is timed."""


@dataclass
class Summary:
    remaining: int
    already_tuned: int = 0
    outcomes: list[Outcome] = field(default_factory=list)


def tune(
    tasks: Sequence[Task],
    contest: Contest,
    store: Store,
    *,
    budget: float = math.inf,
    jobs: int = 1,
    again: bool = False,
    on_progress: Callable[[Summary], None] = lambda summary: None,
    now: Callable[[], float] = time.monotonic,
) -> Summary:
    deadline = now() + budget
    summary = Summary(len(tasks))
    with contextlib.suppress(TimeoutError), store.held(budget):
        todo = [task for task in tasks if again or not store.has(task.workload.op.name, task.shape_class)]
        summary.remaining, summary.already_tuned = len(todo), len(tasks) - len(todo)
        on_progress(summary)
        if not todo:
            return summary
        with contextlib.closing(Screen(contest.executor.target(contest.device), jobs, now)) as screen:
            compiling = collections.deque(map(screen.submit, todo[:_AHEAD]))
            for place, task in enumerate(todo):
                compiling.extend(map(screen.submit, todo[place + _AHEAD : place + _AHEAD + 1]))
                outcome = contest.run(task, compiling.popleft()(deadline - now()), lambda: now() >= deadline)
                if outcome.entry:
                    store.save(outcome.op, outcome.shape_class, outcome.entry)
                summary.outcomes.append(outcome)
                summary.remaining -= 1
                on_progress(summary)
                if outcome.faults and not _answers(contest.device):
                    break
    return summary


def _answers(device: torch.device) -> bool:
    """After a stray access, a device fails every call until the process ends."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return False
    return True
