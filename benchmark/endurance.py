"""Resident memory over many calls whose shapes never repeat, on the stand-in for CUDA."""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import flag_gems

CALLS, READINGS = 100_000, 10


def _resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure() -> list[int]:
    x, weight = (torch.empty(rows, 64, dtype=torch.bfloat16, device="cuda") for rows in (CALLS, 64))
    calls = [lambda x: x * 0.5, lambda x: x @ weight, lambda x: F.rms_norm(x, (64,)), lambda x: x.softmax(-1)]
    readings = []
    with flag_gems.use_gems(strict=True):
        for rows in range(CALLS, CALLS - 32, -1):  # torch's allocator takes its largest block first.
            calls[rows % len(calls)](x[:rows])
        for done in range(1, CALLS + 1):
            # Scattered, so that every kernel has been compiled by the first reading.
            calls[done % len(calls)](x[: 1 + done * 7919 % CALLS])
            if done % (CALLS // READINGS) == 0:
                readings.append(_resident_bytes())
    assert sum(record.triton for record in flag_gems.stats().values()) >= CALLS
    return readings


if __name__ == "__main__":
    json.dump(measure(), sys.stdout)
