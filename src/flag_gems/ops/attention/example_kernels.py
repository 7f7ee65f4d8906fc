# mypy: allow-untyped-defs, allow-incomplete-defs
"""The hooks that the audit compiles and the benchmarks time."""

import triton


@triton.jit
def tilt(score, batch, head, q_idx, kv_idx):
    return score * 0.5 + (kv_idx - q_idx) * 0.001


@triton.jit
def tilt_grad(score, batch, head, q_idx, kv_idx):
    return 0.5


@triton.jit
def dilated(batch, head, q_idx, kv_idx):
    return (q_idx & 1) == (kv_idx & 1)


@triton.jit
def louder_start(batch, head, q_idx, kv_idx):
    return (kv_idx < 4) * 0.5 + 1.0
