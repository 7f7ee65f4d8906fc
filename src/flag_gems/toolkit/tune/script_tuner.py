"""Measures a running script's own calls between its steps, and leaves the script as it found it."""

import contextlib
import copy
import logging
import time
from collections.abc import Callable, Iterator

import torch
from rich.console import Console

from flag_gems.dispatch import activation
from flag_gems.runtime import policy, stats, tuning
from flag_gems.runtime.engine import Engine, current_engine, using_engine
from flag_gems.runtime.torch_adapter import disable_autocast, disable_dispatch_modes, disable_torch_function
from flag_gems.runtime.tuning import ClassKey, Evidence
from flag_gems.toolkit.measure import clocks
from flag_gems.toolkit.measure.clocks import local_device
from flag_gems.toolkit.tune.contest import Contest, Outcome
from flag_gems.toolkit.tune.store import Store
from flag_gems.toolkit.tune.tasks import ScriptClasses, Task
from flag_gems.toolkit.tune.tuner import Summary, showing_progress, tune
from flag_gems.toolkit.tune.workers import usual_jobs

logger = logging.getLogger("flag_gems")


class ScriptTuner:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.spent, self._now = 0.0, now
        self._device = local_device()
        target = current_engine().executor.target(self._device)
        self._classes = ScriptClasses(target)
        chip = target.device_name
        self._store = Store(tuning.user_table_path(chip), chip) if chip else None
        self._settled: set[ClassKey] = set()
        """Measured, or not to be tried again in this process."""
        if self._store is None:
            logger.warning("flag_gems tunes nothing in the interpreter, whose timings are not speed.")

    def run(self, budget: float) -> None:
        """For at most about `budget` seconds."""
        if self._store is None:
            return
        start = self._now()
        self._classes.gather()
        tasks = [task for task in self._classes.heaviest_first() if task.key not in self._settled]
        engine, new_lengths = current_engine(), self._classes.new_lengths()
        if tasks:
            self._measure(tasks, self._store, budget)
        if tasks or new_lengths != engine.evidence.new_lengths:
            # Read afresh even if this process measured nothing: another rank may have.
            engine.adopt(
                Evidence(None if self._store.writable else copy.deepcopy(self._store.table), new_lengths)
            )
            activation.register_afresh()
        self.spent += self._now() - start

    def _measure(self, tasks: list[Task], store: Store, budget: float) -> None:
        console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        with _apart_from_the_script(self._device), showing_progress(console) as show:
            try:
                contest = Contest(current_engine().executor, self._device, clocks.device_clock(self._device))
            except torch.OutOfMemoryError:
                logger.warning("flag_gems cannot tune: the device has too little memory left.")
                self._settled.update(task.key for task in tasks)
                return
            summary = tune(
                tasks, contest, store, budget=budget, jobs=usual_jobs(), on_progress=show, now=self._now
            )
            del contest
        done = {(outcome.op, outcome.shape_class) for outcome in summary.outcomes}
        self._settled.update(done if summary.remaining else (task.key for task in tasks))
        for outcome in summary.outcomes:
            for fault in outcome.faults[:1]:
                logger.warning("flag_gems met a fault in tuning %s, %s: %s", outcome.op, outcome.case, fault)
        if summary.device_died:
            raise RuntimeError(
                f"a kernel of {summary.outcomes[-1].op} failed while flag_gems was tuning it, and the device "
                "cannot go on. The next run will pass over that shape class."
            )
        if summary.outcomes or summary.remaining:
            console.print(_account(summary))


def _account(summary: Summary) -> str:
    def is_ours(outcome: Outcome) -> bool:
        entry = outcome.entry
        return entry is not None and policy.is_ahead(entry.microseconds, entry.native_microseconds)

    measured = sum(outcome.entry is not None for outcome in summary.outcomes)
    parts = [
        f"flag_gems measured {measured} shape classes, and is ahead in {sum(map(is_ours, summary.outcomes))}."
    ]
    if skipped := sum(outcome.skipped is not None for outcome in summary.outcomes):
        parts.append(f"Memory was short for {skipped}.")
    if summary.remaining:
        parts.append(f"The budget is spent, and the next run continues with the other {summary.remaining}.")
    return " ".join(parts)


@contextlib.contextmanager
def _apart_from_the_script(device: torch.device) -> Iterator[None]:
    """Stock PyTorch with none of the script's modes. Its generators and our counts are put back after."""
    engine, module = current_engine(), torch.get_device_module(device)
    with (
        activation.stock_aten(),
        # A baseline runs our ops too, and those calls are not the script's.
        using_engine(Engine(engine.executor, engine.device_type, evidence=engine.evidence)),
        stats.uncounted(),
        torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type),
        disable_dispatch_modes(),
        disable_torch_function(),
        disable_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        try:
            yield
        finally:
            # Blocks of scratch sizes would fragment the pool. A dead device must still be reported.
            with contextlib.suppress(RuntimeError, AttributeError):
                module.empty_cache()
