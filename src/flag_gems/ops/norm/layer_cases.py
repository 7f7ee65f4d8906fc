"""LayerNorm from BERT's width to rows that no program can hold."""

from collections.abc import Iterator

import torch

from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense

_WIDTHS = (768, 8192, 65536)
_FUSED_WIDTHS = (1024, 8192)
_ELEMENTS = 2**26
_EPS = 1e-5
_EVERY_GRADIENT = [True, True, True]


def _operands(
    dtype: torch.dtype, widths: tuple[int, ...], tiny: bool
) -> Iterator[tuple[str, TensorSpec, TensorSpec, TensorSpec]]:
    """A label, an input, a parameter and a statistic."""
    for rows, width in [(9, 96)] if tiny else [(_ELEMENTS // width, width) for width in widths]:
        x, statistic = dense((rows, width), dtype), dense((rows, 1), math_dtype(dtype))
        yield f"width {width}", x, dense((width,), dtype), statistic


def layer_norm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, parameter, _ in _operands(dtype, _WIDTHS, tiny):
        yield Case(label, (x, list(parameter.shape), parameter, parameter, _EPS))
    if not tiny:
        yield Case("few wide rows", (x.narrow(0, 0, 8), list(parameter.shape), parameter, parameter, _EPS))


def layer_norm_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, parameter, statistic in _operands(dtype, _WIDTHS, tiny):
        yield Case(
            label, (x, x, list(parameter.shape), statistic, statistic, parameter, parameter, _EVERY_GRADIENT)
        )


def skip_layer_norm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, parameter, _ in _operands(dtype, _FUSED_WIDTHS, tiny):
        yield Case(label, (x, x, parameter, parameter, 1, _EPS, False, True))


def skip_layer_norm_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, parameter, statistic in _operands(dtype, _FUSED_WIDTHS, tiny):
        yield Case(label, (x, None, x, parameter, parameter, statistic, statistic, 1, _EVERY_GRADIENT))
