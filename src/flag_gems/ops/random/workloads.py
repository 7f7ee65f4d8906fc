"""Random draws at real models' shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# A weight matrix to initialise, activations to drop, and a vocabulary to sample.

dense = TensorSpec.dense


def matrices(args: Sequence[Any], dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """In `args`, "tensor" stands for one of this dtype, and "mask" for one of bools."""
    shape = (7, 33) if tiny else (16384, 4096)
    filled = {"tensor": dense(shape, dtype), "mask": dense(shape, torch.bool)}
    yield Case("x".join(map(str, shape)), tuple(filled.get(arg, arg) for arg in args))


def multinomial(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    weights = dense((3, 50) if tiny else (64, 128256), dtype)
    yield Case("next token", (weights, 1, False))
    if not tiny:
        yield Case("16 with replacement", (weights, 16, True))


def randperm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """The result is int64 whatever the model's dtype."""
    count = 50 if tiny else 2**20
    yield Case(str(count), (count,), {"generator": None, "out": dense((count,), torch.int64)})
