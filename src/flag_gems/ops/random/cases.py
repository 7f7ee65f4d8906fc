"""A weight matrix to initialise, activations to drop, and a vocabulary to sample."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense

TENSOR, MASK = object(), object()
"""Stand for a tensor of the case's dtype, and for one of bools."""


def matrices(*args: Any) -> Callable[..., Iterator[Case]]:
    def cases(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
        shape = (7, 33) if tiny else (16384, 4096)
        filled = {TENSOR: dense(shape, dtype), MASK: dense(shape, torch.bool)}
        yield Case("x".join(map(str, shape)), tuple(filled.get(arg, arg) for arg in args))

    return cases


def multinomial(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    weights = dense((3, 50) if tiny else (64, 128256), dtype)
    yield Case("next token", (weights, 1, False))
    if not tiny:
        yield Case("16 with replacement", (weights, 16, True))


def randperm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """The result is int64 whatever the model's dtype."""
    count = 50 if tiny else 2**20
    yield Case(str(count), (count,), {"generator": None, "out": dense((count,), torch.int64)})
