"""Runs the benchmark's training steps without timing them, to compile their kernels or tune their shapes."""

import argparse
import contextlib
import importlib.util
from collections.abc import Sequence

import torch

import flag_gems
from benchmark.jobs import Job, optimizer_of
from benchmark.timed_step import TIMED, liger
from flag_gems.runtime.engine import current_engine
from flag_gems.toolkit.measure.clocks import local_device, training_dtype


def _run(job: Job, device: torch.device, under_liger: bool) -> None:
    dtype = training_dtype(current_engine().executor.target(device))
    model, inputs = job.model(device, dtype), job.inputs(device)
    optimizer, scope = optimizer_of(model), contextlib.nullcontext
    if under_liger:
        side = liger(model)
        model, scope = side.model, side.scope
    for _ in range(2):
        with scope():
            job.loss(model, inputs, dtype).backward()
        optimizer.step()
        optimizer.zero_grad()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.prepare_step", description=__doc__)
    parser.add_argument("side", choices=("auto", "triton", "liger"))
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="as enable(tune=SECONDS)")
    arguments, device = parser.parse_args(argv), local_device()
    if arguments.side != "liger":
        flag_gems.enable(policy=arguments.side, tune=arguments.tune or False)
    # One layer launches every kernel, but the optimizer's shape classes depend on the whole model.
    jobs = [TIMED["full"]] if arguments.tune else [job.with_layers(1) for job in TIMED.values()]
    for job in jobs:
        if not job.checkpointed and (not job.lora or importlib.util.find_spec("peft")):
            _run(job.tiny() if device.type == "cpu" else job, device, arguments.side == "liger")
    if arguments.tune:
        flag_gems.report()


if __name__ == "__main__":
    main()
