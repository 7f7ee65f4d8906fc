"""Host time of small calls, on the stand-in for CUDA. test_host_time.py runs this, and reads its JSON.

The stand-in's driver and cuBLAS return at once, for PyTorch's kernels as for ours. PyTorch's side is thus
quicker than on a GPU, where cuBLAS also spends time choosing a kernel.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.dispatch.cpp import extension
from tests.launch.stand_in import launch_counts

ROUNDS, CALLS = 60, 200


def _cases() -> dict[str, Callable[[], object]]:
    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda")

    a, b, out, weight = empty(128, 256), empty(256, 128), empty(128, 128), empty(256)
    bias, left, right = (empty(4, 64, 64) for _ in range(3))
    q, k, v = (empty(1, 4, 128, 64) for _ in range(3))
    return {
        "mm": lambda: torch.mm(a, b),
        "mm, out=": lambda: torch.mm(a, b, out=out),
        "baddbmm": lambda: torch.baddbmm(bias, left, right, alpha=0.125),
        "rms_norm": lambda: F.rms_norm(a, (256,), weight),
        "attention": lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    }


def _switch_to(side: str) -> None:
    """At these sizes, policy "auto" falls back on every call."""
    if side == "native":
        return flag_gems.disable()
    layer, outcome = side.split()
    os.environ[extension.VARIABLE] = str(int(layer == "C++"))
    flag_gems.enable(policy="triton" if outcome == "hit" else "auto", models=False)


def _microseconds(call: Callable[[], object], on_triton: bool) -> float:
    call()
    before = launch_counts()[not on_triton]
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    elapsed = time.thread_time() - start
    assert launch_counts()[not on_triton] >= before + CALLS, "the other side's kernel ran"
    return elapsed / CALLS * 1e6


def measure() -> dict[str, dict[str, float]]:
    """For each call and side, the least CPU time of any round. The sides take turns."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # The stand-in has no cuDNN.
    layers = ["Python"] if extension.problem() else ["Python", "C++"]
    sides = ["native", *(f"{layer} {outcome}" for layer in layers for outcome in ("hit", "fallback"))]
    cases = _cases()
    least = {name: dict.fromkeys(sides, math.inf) for name in cases}
    for _ in range(ROUNDS):
        for side in sides:
            _switch_to(side)
            for name, call in cases.items():
                least[name][side] = min(least[name][side], _microseconds(call, side.endswith("hit")))
    return least


if __name__ == "__main__":
    json.dump(measure(), sys.stdout)
