"""Optimizer steps at real models' shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# The parameters of Llama-3.2-1B's first layers, or a few odd sizes for the interpreter.

dense = TensorSpec.dense

_ATTENTION = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (2048,)]
_MLP = [(8192, 2048), (8192, 2048), (2048, 8192), (2048,)]


def _parameters(dtype: torch.dtype, tiny: bool) -> tuple[str, list[TensorSpec]]:
    label, shapes = ("odd sizes", [(5, 7), (130,), ()]) if tiny else ("4 layers", (_ATTENTION + _MLP) * 4)
    return label, [dense(shape, dtype) for shape in shapes]


def lists(args: Sequence[Any], dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """In `args`, "tensors" stands for the parameters, and "numbers" for a number for each."""
    label, tensors = _parameters(dtype, tiny)
    filled = {"tensors": tensors, "numbers": [0.5 + place / 64 for place in range(len(tensors))]}
    yield Case(label, tuple(filled.get(arg, arg) for arg in args))


def adam(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, tensors = _parameters(dtype, tiny)
    one = dense((), torch.float32)
    steps = [one] * len(tensors)
    plain = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-8}
    yield Case(label, (*[tensors] * 4, [], steps), plain | {"amsgrad": False, "maximize": False})
    if not tiny:
        options = {"amsgrad": True, "maximize": True, "grad_scale": one, "found_inf": one}
        yield Case(f"{label} amsgrad scaled", (*[tensors] * 5, steps), plain | options)


def unscale(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, tensors = _parameters(dtype, tiny)
    yield Case(label, (tensors, dense((1,), torch.float32), dense((1,), torch.float32)))


def update_scale(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """The scale is fp32 whatever the model's dtype."""
    one = dense((1,), torch.float32)
    yield Case("one scale", (one, dense((1,), torch.int32), one, 2.0, 0.5, 2000))
