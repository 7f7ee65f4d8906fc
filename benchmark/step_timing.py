"""Times jobs on every side, one side at a time, and checks each side's results against stock PyTorch's."""

import statistics
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmark.bench import Samples, spreads, why_absent
from benchmark.jobs import Job
from benchmark.run_file import OURS, STOCK, Row
from benchmark.side_process import SideProcess, step_counts, warm_caches
from benchmark.timed_step import Timing
from flag_gems.toolkit.measure.check import WrongResult
from flag_gems.toolkit.measure.clocks import medians

# For each parameter's gradient. Rounding through all the layers stays below; a wrong kernel gives about 1.
_LIMIT = 0.2
_LIMIT_WITH_EXPERTS = 0.5
"""Rounding also sends some tokens to other experts."""
_LIMIT_IN_FP8 = 0.8
"""Random layers amplify its rounding. An emulation of `full` at a sixteenth of its width was off by 0.6."""

Outcomes = dict[str, Timing | Exception]
"""By each side's title."""


class StepTimer:
    """The device holds one side's model at a time. So the jobs that share a model are timed together."""

    def __init__(
        self, jobs: Mapping[str, Job], sides: Sequence[str], self_test: bool, profiles: Path | None
    ) -> None:
        self._jobs, self._self_test, self._profiles = dict(jobs), self_test, profiles
        self._processes = {name: SideProcess(name) for name in sides}
        self._outcomes: dict[tuple[str, torch.dtype], Outcomes] = {}

    def warm(self, dtype: torch.dtype) -> None:
        groups = dict.fromkeys(map(self._sharing_a_model, self._jobs))
        warm_caches(list(self._processes), [[self._jobs[name] for name in x] for x in groups], dtype)

    def time(self, name: str, dtype: torch.dtype) -> tuple[Row, Samples]:
        if (name, dtype) not in self._outcomes:
            for process in self._processes.values():
                process.wait_until_started()  # Or their imports would slow the first side's host.
            for side, process in self._processes.items():
                for each in self._sharing_a_model(name):
                    self._run(side, each, dtype)
                process.free_device()
        return checked_row(self._jobs[name], dtype, self._outcomes.pop((name, dtype)))

    def close(self) -> None:
        for process in self._processes.values():
            process.close()

    def _sharing_a_model(self, name: str) -> tuple[str, ...]:
        return tuple(other for other, job in self._jobs.items() if job.shares_model_with(self._jobs[name]))

    def _run(self, side: str, name: str, dtype: torch.dtype) -> None:
        process, job = self._processes[side], self._jobs[name]
        title, outcomes = process.side.title, self._outcomes.setdefault((name, dtype), {})
        if not process.side.serves(job) or isinstance(outcomes.get(STOCK), Exception):
            return
        profile = self._profiles and self._profiles / f"{name}-{side}.txt"
        try:
            timing = process.time(job, dtype, *((0, 1) if self._self_test else step_counts(job)), profile)
        except Exception as error:  # Other people's code, and compilers, raise anything.
            if isinstance(error, torch.OutOfMemoryError) and title == STOCK and job.batch > 1:
                self._jobs[name] = replace(job, batch=job.batch // 2)
                return self._run(side, name, dtype)
            outcomes[title] = error
            traceback.print_exception(error)
            return
        outcomes[title] = timing
        if not self._self_test:
            steps = " ".join(f"{seconds * 1e3:.1f}" for seconds in timing.seconds)
            error, _ = _worst_error(timing, outcomes[STOCK])
            median = statistics.median(timing.seconds) * 1e3
            print(f"{name}, {title}: {median:.1f} ms ({steps}); off stock's by {error:.2g}", flush=True)


def checked_row(job: Job, dtype: torch.dtype, outcomes: Outcomes) -> tuple[Row, Samples]:
    """Raises what stock or plain `enable()` did wrong. Another side that fails is listed as absent."""
    timings, absent = {}, {}
    for title, outcome in outcomes.items():
        if isinstance(outcome, Timing):
            error, name = _worst_error(outcome, outcomes[STOCK])
            is_in_fp8 = job.precision and (title.startswith(OURS) or title.endswith("float8"))
            if error <= (_LIMIT_IN_FP8 if is_in_fp8 else _LIMIT_WITH_EXPERTS if job.has_experts else _LIMIT):
                timings[title] = outcome
                continue
            outcome = WrongResult(f"{name} is off by {error:.2g}")
        if title in (STOCK, OURS):
            raise outcome
        absent[title] = why_absent(outcome)
    samples = {title: timing.seconds for title, timing in timings.items()}
    row = Row(
        "training",
        job.title,
        job.shape,
        str(dtype).removeprefix("torch."),
        "wall",
        medians(samples),
        spreads(samples),
        absent,
        {title: timing.peak_bytes for title, timing in timings.items() if timing.peak_bytes},
        tokens=timings[STOCK].tokens,
    )
    return row, samples


def _worst_error(timing: Timing, stock: Timing) -> tuple[float, str]:
    def error(name: str) -> float:
        off = np.linalg.norm(timing.results.get(name, np.nan) - stock.results[name])
        return float(np.nan_to_num(off / max(np.linalg.norm(stock.results[name]), 1e-30), nan=np.inf))

    return max((error(name), name) for name in stock.results)
