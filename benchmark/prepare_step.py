"""Runs the benchmark's training step without timing it, to compile its kernels or to tune its shapes."""

import argparse
import contextlib
from collections.abc import Sequence

import torch

import flag_gems
from benchmark.llama_step import BATCH, LENGTH, LLAMA_3_2_1B, TINY, liger, random_llama
from flag_gems.runtime.engine import current_engine
from flag_gems.toolkit.measure.clocks import local_device, training_dtype


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.prepare_step", description=__doc__)
    parser.add_argument("side", choices=("auto", "triton", "liger"))
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="as enable(tune=SECONDS)")
    arguments, device = parser.parse_args(argv), local_device()
    # One layer launches every kernel, but the optimizer's shape classes depend on the whole model.
    sizes = LLAMA_3_2_1B if arguments.tune else LLAMA_3_2_1B | {"num_hidden_layers": 1}
    sizes, batch, length = (TINY, 1, 16) if device.type == "cpu" else (sizes, BATCH, LENGTH)
    dtype = training_dtype(current_engine().executor.target(device))
    model, tokens = random_llama(device, sizes, dtype, batch, length)
    optimizer, scope = torch.optim.AdamW(model.parameters(), lr=1e-5), contextlib.nullcontext
    if arguments.side == "liger":
        side = liger(model)
        model, scope = side.model, side.scope
    else:
        flag_gems.enable(policy=arguments.side, tune=arguments.tune or False)
    for _ in range(2):
        with scope():
            model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if arguments.tune:
        flag_gems.report()


if __name__ == "__main__":
    main()
