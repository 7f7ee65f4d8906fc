"""Reductions of a Llama's activations, gradients and logits."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec


def _activations(dtype: torch.dtype, tiny: bool) -> TensorSpec:
    return TensorSpec.dense((6, 40) if tiny else (16384, 4096), dtype)


def whole(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("whole", (_activations(dtype, tiny),))


def norms(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield from whole(dtype, tiny)
    for order in (1, 3):
        yield Case(f"order {order}", (_activations(dtype, tiny), order, [1]))


def rows(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("rows", (_activations(dtype, tiny), [1]))


def along_a_row(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("rows", (_activations(dtype, tiny), 1))


def every_direction(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield from rows(dtype, tiny)
    if not tiny:
        yield Case("columns", (_activations(dtype, tiny), [0]))
        yield Case("channels", (TensorSpec.dense((128, 256, 56, 56), dtype), [0, 2, 3]))


def logits(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("logits", (TensorSpec.dense((2, 100) if tiny else (64, 128256), dtype), 1))
