"""Reductions and scans at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Reductions of a Llama's activations, gradients and logits.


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


# Scans as sampling and expert routing use them.

dense = TensorSpec.dense


def cumsum(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    if tiny:
        yield Case("rows", (dense((3, 50), dtype), 1))
        return
    yield Case("vocabulary", (dense((64, 128256), dtype), 1))
    yield Case("tokens by expert", (dense((65536, 64), dtype), 0))


def nonzero_cases(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """Half of the elements are set: see the baseline."""
    x = dense((2, 20) if tiny else (8, 16384), dtype)
    yield Case("expert mask", (x, x.numel // 2))
