"""Times attention's Hopper form beside PyTorch over a grid of shape classes, for the shipped table.

    python -m benchmark.attention_table measure FOLDER [--budget SECONDS]    # needs the GPU to itself
    python -m benchmark.attention_table ship FOLDER

`flaggems tune` would time some thirty variants of each class. This times that one alone.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch

from flag_gems.ops.attention import workloads
from flag_gems.ops.baselines import BASELINES
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.engine import Engine, current_engine, using_engine
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.tuning import SHIPPED, empty_table, kernels_of, libraries, table_name
from flag_gems.runtime.tuning_table import Entry, read_table, write_table
from flag_gems.toolkit.measure.check import on_triton, scratch_arguments
from flag_gems.toolkit.measure.clocks import device_clock, interleaved, local_device, medians
from flag_gems.toolkit.tune.tasks import plan_of

_SECONDS = 0.04
_MOST_DISAGREEMENT = 0.02


def grid() -> Iterator[Workload]:
    for case in workloads.size_grid(torch.bfloat16):
        yield Workload(OPS["attention"], case, False)
        yield Workload(OPS["attention_backward"], workloads.plain_backward_of(case), False)


def measure(folder: Path, budget: float) -> None:
    deadline, device = time.monotonic() + budget, local_device()
    executor, clock = current_engine().executor, device_clock(device)
    target = executor.target(device)
    table = empty_table(target.device_name)
    for workload in itertools.takewhile(lambda _: time.monotonic() < deadline, grid()):
        plan, baseline = plan_of(workload, target, {"specialised": True}), BASELINES[workload.op.name]
        variant = asdict(plan.choice.variant)
        with using_engine(Engine(executor, device.type, variant)) as engine:
            args, _ = scratch_arguments(workload, device)
        ours = on_triton(engine, workload.op)(*args)
        stock = baseline.bind(baseline.stock, *args)
        wanted = stock()
        for got, right in zip(ours(), [wanted] if torch.is_tensor(wanted) else wanted, strict=False):
            if not (error := float((got - right).float().norm() / right.float().norm())) < _MOST_DISAGREEMENT:
                raise SystemExit(f"{workload.op.name}, {workload.case.label}: off by {error:.2g}")
        times = medians(interleaved(clock, {"ours": ours, "stock": stock}, _SECONDS))
        microseconds = (round(times[side] * 1e6, 2) for side in ("ours", "stock"))
        entry = Entry(variant, *microseconds, workload.case.label, kernels_of(plan), libraries())
        table.ops.setdefault(workload.op.name, {})[plan.shape_class] = entry
        write_table(table, folder / table_name(table.chip))
        rate = plan.flops / times["ours"] / 1e12
        print(
            f"{workload.op.name:18} {workload.case.label:36} {rate:4.0f} TFLOP/s {entry.speedup:.2f}",
            flush=True,
        )


def ship(folder: Path) -> None:
    """Each class keeps the time that cuDNN was seen to spend planning a new length."""
    for path in folder.glob("*-triton-*.json"):
        measured, shipped = read_table(path), read_table(SHIPPED / path.name)
        for op, entries in measured.ops.items():
            for name, entry in entries.items():
                planning = getattr(shipped.ops[op].get(name), "native_planning_microseconds", 0)
                shipped.ops[op][name] = replace(entry, native_planning_microseconds=planning)
        write_table(shipped, SHIPPED / path.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "ship"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget", type=float, default=600, help="seconds")
    options = parser.parse_args()
    if options.action == "measure":
        measure(options.folder, options.budget)
    else:
        ship(options.folder)
