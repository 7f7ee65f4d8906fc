"""What an H100's measured rates predict for a step in FP8, from counts on the stand-in for CUDA.

    python -m benchmark.predicted_step {lora,full}

It prints JSON. A prediction is no measurement: it leaves out the host, and the gaps between launches.
"""

import collections
import json
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import flag_gems
from benchmark.counted_step import stand_in_for_scaled_mm, step_of
from benchmark.jobs import JOBS
from flag_gems.ops.fp8 import linear
from flag_gems.runtime import stats
from flag_gems.runtime.device_executor import DeviceExecutor

MEASURED_STEPS = {"lora": 256, "full": 123}
"""Milliseconds in bf16."""
MEASURED_MATMULS = {"bf16": 158, "cuBLAS": 90, "cuBLAS, sums in fp32": 100, "ours, with an addend": 100}
"""Milliseconds for `_MEASURED_FLOPS`: Llama-3-8B's layers at 4,096 tokens, and their inputs' gradients."""
_MEASURED_FLOPS, _BYTES_PER_MILLISECOND = 114.35e12, 2.97e9

counts: collections.Counter[str] = collections.Counter()


def _counting_bytes(executor: Any, plan: Any, device: Any, make: Any = DeviceExecutor.program) -> Any:
    program = make(executor, plan, device)

    def counted(slots: Any) -> Any:
        counts["bytes"] += 0 if plan.flops else plan.least_bytes
        return program(slots)

    return counted


def _counting_flops(multiply: Callable[..., Any]) -> Callable[..., Any]:
    def counted(left: Any, right: Any, *args: Any, fast: bool = True, **kwargs: Any) -> Any:
        ours = flag_gems.stats().get("row_scaled_mm")
        y = multiply(left, right, *args, fast=fast, **kwargs)
        is_ours = flag_gems.stats()["row_scaled_mm"].triton > (ours.triton if ours else 0)
        kind = "ours, with an addend" if is_ours else "cuBLAS" if fast else "cuBLAS, sums in fp32"
        counts[kind] += 2 * y.numel() * left.values.shape[1]
        return y

    return counted


def predict(name: str) -> dict[str, float]:
    """In milliseconds. Bytes are those that our kernels move outside matmuls and attention."""
    step, moved = step_of(JOBS[name]), []
    for precision in (None, "fp8"):
        flag_gems.enable(precision=precision, replay=False)
        for _ in range(2):
            counts.clear()
            step()
        moved.append(counts.pop("bytes"))
    if stats.turned_off:
        raise RuntimeError(f"the step was not counted whole: {stats.turned_off}")
    parts = {
        "the step in bf16": MEASURED_STEPS[name],
        "its layers' matmuls": -counts.total() / _MEASURED_FLOPS * MEASURED_MATMULS["bf16"],
        "those in FP8": sum(x / _MEASURED_FLOPS * MEASURED_MATMULS[kind] for kind, x in counts.items()),
        "quantising and transposing": (moved[1] - moved[0]) / _BYTES_PER_MILLISECOND,
    }
    return parts | {"predicted": sum(parts.values())}


if __name__ == "__main__":
    os.environ["USE_C_EXTENSION"] = "0"  # Its launches would not be counted.
    torch.backends.cuda.enable_cudnn_sdp(False)  # It does not start on the stand-in.
    stand_in_for_scaled_mm()
    mock.patch.object(DeviceExecutor, "program", _counting_bytes).start()
    mock.patch.object(linear, "multiply", _counting_flops(linear.multiply)).start()
    print(json.dumps(predict(sys.argv[1])))
