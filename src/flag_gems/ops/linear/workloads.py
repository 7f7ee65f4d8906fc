"""LoRA of rank 16 on Llama-3-8B's layers."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense
_RANK = 16


def _half(dtype: torch.dtype) -> torch.dtype:
    """fp32 adapters reach these ops under autocast."""
    return torch.bfloat16 if dtype == torch.float32 else dtype


def _sizes(tiny: bool) -> tuple[int, int, int]:
    return (72, 32, 48) if tiny else (4096, 4096, 14336)


def adapted_mm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    (tokens, width, inner), dtype = _sizes(tiny), _half(dtype)

    def matmul(k: int, n: int, rank: int, order: tuple[int, int]) -> tuple[TensorSpec, ...]:
        x, hidden = dense((tokens, k), dtype), dense((tokens, rank), dtype)
        return x, dense((k, n), dtype, order), hidden, dense((rank, n), dtype, order)

    yield Case("up forward", (*matmul(width, inner, _RANK, (1, 0)), None))
    yield Case("down with a residual", (*matmul(inner, width, _RANK, (1, 0)), dense((tokens, width), dtype)))
    yield Case("q with a bias", (*matmul(width, width, _RANK, (1, 0)), dense((width,), dtype)))
    yield Case("q input gradient", (*matmul(width, width, 3 * _RANK, (0, 1)), None))


def adapter_gradients(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    (tokens, width, inner), dtype = _sizes(tiny), _half(dtype)
    hidden = dense((tokens, _RANK), dtype)
    for label, outputs in (("up", inner), ("q", width)):
        grad, up = dense((tokens, outputs), dtype), dense((outputs, _RANK), dtype)
        yield Case(label, (grad, hidden, up, hidden, 2.0, 1.0, torch.float32))


def cast_adapters(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    _, width, inner = _sizes(tiny)
    downs, ups = [dense((_RANK, width), torch.float32)] * 2, [dense((inner, _RANK), torch.float32)] * 2
    yield Case("gate and up", (downs, ups, dtype))
