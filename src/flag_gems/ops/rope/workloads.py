"""RoPE at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# RoPE on Llama-3's heads: transformers' layout for training, and tables with positions for serving.

dense = TensorSpec.dense

_BATCH, _LENGTH, _HEADS = 4, 4096, (32, 8)


def rope(dtype: torch.dtype) -> Iterator[Case]:
    for dim in (64, 128):
        q, k = (dense((_BATCH, _LENGTH, heads, dim), dtype).transpose(1, 2) for heads in _HEADS)
        angles = dense((1, _LENGTH, dim), dtype)
        yield Case(f"transformers head {dim}", (q, k, angles, angles, None, False, True, dtype))
    q, k = (dense((_BATCH, _LENGTH, heads, 128), dtype) for heads in _HEADS)
    angles = dense((1, _LENGTH, 64, 2), torch.float32)
    yield Case("neighbours", (q, k, angles, angles, None, True, False, dtype))
    for case in rope_(dtype):
        yield Case(case.label, (*case.args, False, dtype))


def norm_rope(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    batch, length, counts = (2, 5, (4, 2)) if tiny else (_BATCH, _LENGTH, _HEADS)
    for label, dim, turned, round_first in (("Qwen3", 128, 128, True), ("Qwen3.5", 256, 64, False)):
        q, k = (dense((batch, length, heads, dim), dtype) for heads in counts)
        weight, angles = dense((dim,), dtype), dense((1, length, turned), dtype)
        yield Case(label, (q, k, weight, weight, angles, angles, 1e-6, round_first, False, dtype))


def rope_(dtype: torch.dtype) -> Iterator[Case]:
    q, k = (dense((_BATCH, _LENGTH, heads, 128), dtype) for heads in _HEADS)
    table, positions = dense((8192, 64), dtype), dense((_BATCH, _LENGTH), torch.int64)
    yield Case("positions", (q, k, table, table, positions, False))
    yield Case("interleaved", (q, k, table, table, None, True))
    q, k = (dense((64, 1, heads, 128), dtype) for heads in _HEADS)
    for interleaved in (False, True):
        label = "interleaved decoding" if interleaved else "decoding"
        yield Case(label, (q, k, table, table, dense((64, 1), torch.int64), interleaved))
