"""Elementwise calls at real models' shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import ANY, Rule

# Elementwise calls on one layer's activations.

dense = TensorSpec.dense


def activations(dtype: torch.dtype, tiny: bool) -> TensorSpec:
    return dense((6, 48) if tiny else (16384, 4096), dtype)


def elementwise(
    rule: Rule, inputs: int, settings: Sequence[Any], dtype: torch.dtype, tiny: bool = False, **keywords: Any
) -> Iterator[Case]:
    if dtype.is_floating_point and dtype not in rule.dtypes:
        dtype = torch.int32
    yield Case("dense", (*[activations(dtype, tiny)] * inputs, *settings), keywords)


def variants(
    inputs: int, options: Sequence[dict[str, Any]], dtype: torch.dtype, tiny: bool = False
) -> Iterator[Case]:
    """One case for each, where an op's keywords choose among functions."""
    for keywords in options:
        for case in elementwise(ANY, inputs, (), dtype, tiny, **keywords):
            yield replace(case, label=" ".join([case.label, *keywords.values()]))


def broadcasts(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    """Every way in which the engine walks memory."""
    x = activations(dtype, tiny)
    rows, width = x.shape
    yield Case("dense", (x, x))
    yield Case("number", (x, 0.5))
    yield Case("bias", (x, dense((width,), dtype)))
    yield Case("row scale", (x, dense((rows, 1), dtype)))
    yield Case("transposed", (x, dense(x.shape, dtype, order=(1, 0))))
    if not tiny:
        yield Case("odd length", (dense((1023, 50257), dtype),) * 2)
        yield Case("per head", (dense((4, 32, 4096, 128), dtype, (0, 2, 1, 3)), dense((4096, 128), dtype)))
        yield Case("per channel", (dense((256, 2048, 7, 7), dtype), dense((2048, 1, 1), dtype)))


def where(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("dense", (activations(torch.bool, tiny), *[activations(dtype, tiny)] * 2))


def masked_fill(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("dense", (activations(dtype, tiny), activations(torch.bool, tiny), 0))


def elu_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    x = activations(dtype, tiny)
    yield Case("dense", (x, 1.0, 1.0, 1.0, False, x))
