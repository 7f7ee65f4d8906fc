"""Attention over 16K tokens of a model 2048 wide, laid out as projections leave them."""

from collections.abc import Iterator

import torch

from flag_gems.ops.attention.reference import keeps_peaks
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense

_TOKENS, _WIDTH = 16384, 2048


def _case(
    label: str,
    dtype: torch.dtype,
    length: int,
    dim: int,
    *,
    causal: bool = False,
    group: int = 1,
    mask: torch.dtype | None = None,
    dropout_p: float = 0.0,
) -> Case:
    batch, heads = _TOKENS // length, _WIDTH // dim
    q, kv = (dense((batch, length, count, dim), dtype).transpose(1, 2) for count in (heads, heads // group))
    padding = None if mask is None else dense((batch, 1, length, length), mask)
    return Case(label, (q, kv, kv, padding, dropout_p, causal, dim**-0.5, "input"))


def _training(dtype: torch.dtype) -> Iterator[Case]:
    for dim in (64, 128):
        for length in (1024, 4096, 16384):
            yield _case(f"head {dim} length {length} full", dtype, length, dim)
            yield _case(f"head {dim} length {length} causal", dtype, length, dim, causal=True)
        yield _case(f"head {dim} grouped", dtype, 4096, dim, causal=True, group=4)
        yield _case(f"head {dim} boolean mask", dtype, 2048, dim, group=4, mask=torch.bool)
    yield _case("head 64 additive mask dropout", dtype, 512, 64, mask=dtype, dropout_p=0.1)
    yield _case("head 256 causal", dtype, 4096, 256, causal=True)
    yield _case("head 72 full", dtype, 1024, 72)  # SigLIP's: not a multiple of 16.
    yield _case("head 80 causal", dtype, 2048, 80, causal=True)  # Phi-2's: padded to a power of two.


def attention(dtype: torch.dtype) -> Iterator[Case]:
    yield from _training(dtype)
    q, kv = dense((32, 32, 1, 128), dtype), dense((32, 8, 2048, 128), dtype)
    yield Case("decoding", (q, kv, kv, None, 0.0, False, 128**-0.5, "input"))
    q, kv = dense((1, 32, 1, 128), dtype), dense((1, 8, 65536, 128), dtype)
    yield Case("decoding long", (q, kv, kv, None, 0.0, False, 128**-0.5, "input"))


def attention_backward(dtype: torch.dtype) -> Iterator[Case]:
    for case in _training(dtype):
        q, k, v, mask, dropout_p, causal, scale, layout = case.args
        planes = 1 + keeps_peaks(dtype, mask.dtype if mask else None, scale)
        rows, seed = dense((planes, *q.shape[:3]), torch.float32), dense((int(dropout_p > 0),), torch.int64)
        yield Case(case.label, (q, q, k, v, mask, q, rows, seed, dropout_p, causal, scale, layout, False))
