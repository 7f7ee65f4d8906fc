"""Launches each op's kernels with no rival's beside them, for a sanitizer to watch."""

import argparse
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from flag_gems.backends import Target
from flag_gems.runtime.engine import Engine, current_engine, using_engine
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.runtime.shapes_file import Workload
from flag_gems.toolkit.measure.check import on_triton, scratch_arguments
from flag_gems.toolkit.measure.clocks import local_device, training_dtype
from flag_gems.toolkit.measure.workloads import declared_workloads, selected_ops
from flag_gems.toolkit.tune.tasks import plan_of


def cheapest_of_each_form(workloads: Iterable[Workload], target: Target) -> list[Workload]:
    """A sanitizer slows kernels a hundredfold, so each variant of each kernel runs at one shape only."""
    plans = [(workload, plan_of(workload, target)) for workload in workloads]
    forms: dict[Any, Workload] = {}
    for workload, plan in sorted(plans, key=lambda pair: (pair[1].flops, pair[1].least_bytes)):
        # Text and absent tensors choose a kernel's code path; numbers only size it.
        paths = tuple(
            (launch.kernel.fn.__name__, name, value)
            for launch in plan.launches
            for name, value in launch.arguments.items()
            if value is None or isinstance(value, str | bool)
        )
        forms.setdefault((workload.op.name, plan.choice and plan.choice.variant, paths), workload)
    return list(forms.values())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.launch_kernels", description=__doc__)
    parser.add_argument("size", choices=("tiny", "full"), help="ragged small shapes, or real models'")
    size = parser.parse_args(argv).size
    device, engine = local_device(), current_engine()
    if isinstance(engine.executor, InterpreterExecutor):  # It is its own sanitizer.
        size, engine = "tiny", Engine(dataclasses.replace(engine.executor, guarded=True), device.type)
    target = engine.executor.target(device)
    declared = declared_workloads(selected_ops(None), [training_dtype(target)], size)
    workloads = [workload for workload in declared if workload.case.dtypes <= target.dtypes]
    with using_engine(engine):
        for workload in cheapest_of_each_form(workloads, target):
            print(f"{workload.op.name}, {workload.case.label}", flush=True)
            args, kwargs = scratch_arguments(workload, device)
            on_triton(engine, workload.op)(*args, **kwargs)()
            torch.get_device_module(device).synchronize()


if __name__ == "__main__":
    main()
