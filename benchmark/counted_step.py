"""A training step on the stand-in for CUDA: its launches, its memory and its host time. Prints JSON.

Llama-3.2-1B's sizes in bf16, 4 x 2,048 tokens and default AdamW. The counts are never speeds.
"""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import flag_gems
from flag_gems.toolkit.roofline.steps import LLAMA_3_2_1B
from tests.fusion import handwritten
from tests.launch.stand_in import launch_counts

_TURNS, _WARMING_STEPS, _STEPS = 60, 3, 3


def _step_of(family: str) -> Callable[[], None]:
    sizes = {name: x for name, x in LLAMA_3_2_1B.items() if name != "rope_parameters"}
    with torch.device("cuda"):
        tokens = torch.zeros(4, 2048, dtype=torch.long)
        model: Any
        if family in handwritten.ROTATIONS:
            model = handwritten.Decoder(family, 16, 2048, 8192, 32, 8, sizes["vocab_size"]).bfloat16()
        else:
            config = transformers.AutoConfig.for_model(family, **sizes, use_cache=False, pad_token_id=0)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        is_bare = family in handwritten.ROTATIONS  # It has no output layer.
        (model(tokens).sum() if is_bare else model(input_ids=tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _counted(step: Callable[[], None]) -> dict[str, float]:
    def totals() -> tuple[int, int]:
        return sum(launch_counts()), torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    torch.cuda.reset_peak_memory_stats()
    before, start = totals(), time.process_time()
    step()
    seconds, after = time.process_time() - start, totals()
    return {
        "launches": after[0] - before[0],
        "GiB allocated": (after[1] - before[1]) / 2**30,
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
        "host ms": seconds * 1e3,
    }


def main(family: str) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # It does not start on the stand-in.
    step = _step_of(family)
    sides: dict[str, Any] = {"PyTorch": contextlib.nullcontext, "flag_gems": flag_gems.use_gems}
    samples: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    for _ in range(_TURNS):
        for side, scope in sides.items():
            with scope():
                counts = [_counted(step) for _ in range(_WARMING_STEPS + _STEPS)][_WARMING_STEPS:]
            samples[side].append(min(counts, key=lambda x: x["host ms"]))
    # A shared machine's speed drifts, so each turn is compared with PyTorch's turn beside it.
    for each in samples.values():
        for turn, stock in zip(each, samples["PyTorch"], strict=True):
            turn["host ratio"] = turn["host ms"] / stock["host ms"]
    medians = {
        side: {name: statistics.median(turn[name] for turn in each) for name in each[0]}
        for side, each in samples.items()
    }
    print(json.dumps(medians))


if __name__ == "__main__":
    main(sys.argv[1])
