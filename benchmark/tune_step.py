"""Tunes the calls of the benchmark's first training job, as a script does with `enable(tune=SECONDS)`."""

import argparse
from collections.abc import Sequence

import flag_gems
from benchmark.jobs import JOBS, optimizer_of
from flag_gems.runtime.engine import current_engine
from flag_gems.toolkit.measure.clocks import local_device, training_dtype


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.tune_step", description=__doc__)
    parser.add_argument("seconds", type=float)
    flag_gems.enable(tune=parser.parse_args(argv).seconds)
    device = local_device()
    job = JOBS["full"].tiny() if device.type == "cpu" else JOBS["full"]
    dtype = training_dtype(current_engine().executor.target(device))
    model, inputs = job.model(device, dtype), job.inputs(device)
    optimizer = optimizer_of(model)
    for _ in range(2):
        job.loss(model, inputs, dtype).backward()
        optimizer.step()
        optimizer.zero_grad()
    flag_gems.report()


if __name__ == "__main__":
    main()
