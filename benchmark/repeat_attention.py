"""Runs attention many times on the same input and compares the bits.

Deterministic algorithms rule out atomics, so a change is a race or a miscompile, as Triton 3.6's ptxas has.
"""

import argparse
import sys
import time
from collections.abc import Sequence

import torch

from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.shapes_file import Workload
from flag_gems.toolkit.measure.check import on_triton, scratch_arguments
from flag_gems.toolkit.measure.clocks import local_device, training_dtype
from flag_gems.toolkit.measure.workloads import declared_workloads, selected_ops

_LEAST_REPEATS, _MOST_REPEATS = 2, 1000


def changed_runs(workload: Workload, device: torch.device, seconds: float) -> tuple[int, int]:
    """How many repeats differed from the first run, and how many there were."""
    args, kwargs = scratch_arguments(workload, device)
    call = on_triton(current_engine(), workload.op)(*args, **kwargs)

    def bits() -> list[torch.Tensor]:
        torch.manual_seed(0)  # For dropout.
        return [x.contiguous().view(torch.uint8) for x in call() if x is not None and x.numel()]

    first, changed, repeats = bits(), 0, 0
    deadline = time.monotonic() + seconds
    while repeats < _LEAST_REPEATS or (repeats < _MOST_REPEATS and time.monotonic() < deadline):
        changed += not all(map(torch.equal, bits(), first))
        repeats += 1
    return changed, repeats


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.repeat_attention", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each case (default: %(default)s)")
    seconds, device = parser.parse_args(argv).seconds, local_device()
    dtype = training_dtype(current_engine().executor.target(device))
    size, seconds = ("tiny", 0) if device.type == "cpu" else ("full", seconds)
    faults = 0
    for workload in declared_workloads(selected_ops(["attention"]), [dtype], size):
        changed, repeats = changed_runs(workload, device, seconds)
        print(f"{workload.op.name}, {workload.case.label}: {changed} of {repeats} repeats differ", flush=True)
        faults += changed
    return int(faults > 0)


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True, warn_only=True)
    sys.exit(main())
