"""Works through shape classes until they are done or the budget is spent."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from flag_gems.backends import Target
from flag_gems.runtime.tuning import Evidence, kernels_of, libraries
from flag_gems.runtime.tuning_table import Failure
from flag_gems.toolkit.tune.contest import Contest, Outcome
from flag_gems.toolkit.tune.screening import Screen
from flag_gems.toolkit.tune.store import FATAL_DEATHS, Standing, Store, deaths, standing
from flag_gems.toolkit.tune.tasks import Task, plan_of

_AHEAD = 24
"""Shape classes that compile while one is timed."""


@dataclass
class Summary:
    remaining: int
    already_tuned: int = 0
    outcomes: list[Outcome] = field(default_factory=list)
    passed_over: list[Task] = field(default_factory=list)
    """They killed the device in an earlier run."""
    device_died: bool = False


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
    target = contest.executor.target(contest.device)
    with contextlib.suppress(TimeoutError), store.held(budget):
        evidence = Evidence()
        ranked = [(standing(task, store, evidence, target), task) for task in tasks]
        last = Standing.FATAL if again else Standing.SUSPECT
        todo = [task for rank, task in sorted(ranked, key=lambda pair: pair[0]) if rank <= last]
        summary.passed_over = [task for rank, task in ranked if rank == Standing.FATAL > last]
        summary.remaining = len(todo)
        summary.already_tuned = len(tasks) - len(todo) - len(summary.passed_over)
        on_progress(summary)
        if not todo:
            return summary
        with contextlib.closing(Screen(target, jobs, now)) as screen:
            compiling = collections.deque(map(screen.submit, todo[:_AHEAD]))
            for place, task in enumerate(todo):
                compiling.extend(map(screen.submit, todo[place + _AHEAD : place + _AHEAD + 1]))
                objections = compiling.popleft()(deadline - now())
                with _blamed(task, store, target) as suspicion:
                    outcome = contest.run(task, objections, lambda: now() >= deadline)
                summary.device_died = bool(outcome.faults) and not _answers(contest.device)
                if summary.device_died:
                    fatal = replace(suspicion, cause=outcome.faults[-1], deaths=FATAL_DEATHS)
                    store.set_failure(task.key, fatal)
                elif outcome.entry:
                    store.save(task.key, outcome.entry)
                summary.outcomes.append(outcome)
                summary.remaining -= 1
                on_progress(summary)
                if summary.device_died:
                    break
    return summary


@contextlib.contextmanager
def _blamed(task: Task, store: Store, target: Target) -> Iterator[Failure]:
    """A process that crashes or hangs cannot say where, so the class is recorded first and cleared after."""
    before, kernels = store.failure(task.key), kernels_of(plan_of(task.workload, target))
    count = deaths(task, store, target) + 1
    store.set_failure(task.key, suspicion := Failure("the process died", count, kernels, libraries()))
    try:
        yield suspicion
    finally:
        store.set_failure(task.key, before)


def _answers(device: torch.device) -> bool:
    """After a stray access, a device fails every call until the process ends."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return False
    return True


# Shows a tuner's progress on stderr.


@contextlib.contextmanager
def showing_progress(console: Console) -> Iterator[Callable[[Summary], None]]:
    """A bar on a terminal. A log gets a line for each class."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # A thread that redraws would take the interpreter's lock from the launches being timed.
    options = {"transient": True, "auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, disable=not console.is_terminal, **options) as progress:  # type: ignore[arg-type]
        bar = progress.add_task("Tuning", total=None)

        def show(summary: Summary) -> None:
            done = len(summary.outcomes)
            progress.update(bar, completed=done, total=done + summary.remaining, refresh=True)
            if done and not console.is_terminal:
                last = summary.outcomes[-1]
                console.print(f"Tuning {done}/{done + summary.remaining}: {last.op}, {last.shape_class}")

        yield show
