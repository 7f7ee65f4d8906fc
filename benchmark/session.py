"""One `pytest benchmark` run: what its options select, and where its rows go."""

import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmark.bench import Bench
from benchmark.machine import new_run
from benchmark.run_file import RESULTS, Row, write_run
from flag_gems.backends import ConfigError, active_backend
from flag_gems.backends.files import UnknownNameError, not_among
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.shapes_file import Workload, read_shapes
from flag_gems.toolkit.measure.clocks import HostClock, device_clock, local_device, training_dtype
from flag_gems.toolkit.measure.workloads import Size, declared_workloads, selected_ops

_SECONDS_A_CASE = {"tiny": 0.3, "quick": 0.3, "full": 0.5}


def is_self_test() -> bool:
    return active_backend().interpreted


class Session:
    def __init__(self, options: Any) -> None:
        self.options = options
        self.self_test = is_self_test()
        if self.self_test and options.results:
            raise pytest.UsageError("--results: the interpreter's timings are not speed, and are never saved")
        if options.shapes and options.dtype:
            raise pytest.UsageError("--dtype cannot be used with --shapes, whose file names each dtype")
        self.device = local_device()
        self.target = current_engine().executor.target(self.device)
        self.dtypes = [getattr(torch, name) for name in dict.fromkeys(options.dtype or ())]
        self.dtypes = self.dtypes or [training_dtype(self.target)]
        try:
            self.ops = selected_ops(options.op)
            self.workloads = self._workloads()
            self.jobs, self.sides = self._steps()
        except (ConfigError, UnknownNameError) as error:
            raise pytest.UsageError(str(error)) from None
        self.run = new_run(self.target, options.commit)
        name = "-".join(re.findall(r"[a-z0-9]+", f"{self.run.chip} {self.run.date}".lower()))
        self.path = Path(options.results or RESULTS).expanduser()
        if self.path.is_dir():
            self.path /= f"{name}.json"
        if self.path.exists():
            raise pytest.UsageError(f"{self.path} is there already; name a new file with --results")

    def _workloads(self) -> list[Workload]:
        if not self.options.shapes:
            size: Size = "tiny" if self.device.type == "cpu" else self.options.size
            declared = declared_workloads(self.ops, self.dtypes, size)
            return [workload for workload in declared if workload.case.dtypes <= self.target.dtypes]
        found = [workload for workload in read_shapes(self.options.shapes) if workload.op in self.ops]
        if not found:
            raise ConfigError(f"{self.options.shapes} has no call of the ops that --op names")
        return found

    def _steps(self) -> tuple[list[str], list[str]]:
        """The names of the jobs and of the sides."""
        if not importlib.util.find_spec("transformers"):
            return [], []
        from benchmark.jobs import JOBS
        from benchmark.sides import ALWAYS, SIDES

        for kind, table in (("job", JOBS), ("side", SIDES)):
            for name in getattr(self.options, kind) or ():
                if name not in table:
                    raise UnknownNameError(f"there is no {kind} {name!r}; {not_among(name, table)}")
        sides = self.options.side or ["liger", *["compiled", "torchao"] * self.compiles_rivals]
        return list(dict.fromkeys(self.options.job or JOBS)), list(dict.fromkeys([*ALWAYS, *sides]))

    @property
    def compiles_rivals(self) -> bool:
        return (self.options.compile or ("no" if self.device.type == "cpu" else "yes")) == "yes"

    @functools.cached_property
    def bench(self) -> Bench:
        host = self.options.clock == "host"
        module = torch.get_device_module(self.device)
        return Bench(
            self.device,
            HostClock(module, 1 if self.self_test else 20) if host else device_clock(self.device),
            self.options.clock,
            0 if self.self_test else _SECONDS_A_CASE[self.options.size],
            self.compiles_rivals,
            self.run.ceilings,
        )

    def keep(self, row: Row) -> None:
        self.run.rows.append(row)
        if not self.self_test:
            write_run(self.run, self.path)
