"""Norms at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import channels_last_order
from flag_gems.templates.sizes import math_dtype

# RMSNorm from one attention head's width to rows that no program can hold.

dense = TensorSpec.dense

_WIDTHS = (128, 1024, 2048, 4096, 5120, 8192, 16384, 32768, 131072)
_ELEMENTS = 2**26
EPS = 1e-5


def _operands(dtype: torch.dtype, widths: tuple[int, ...]) -> Iterator[tuple[str, TensorSpec, TensorSpec]]:
    for width in widths:
        yield f"width {width}", dense((_ELEMENTS // width, width), dtype), dense((width,), dtype)


def rms_norm(dtype: torch.dtype) -> Iterator[Case]:
    for label, x, weight in _operands(dtype, _WIDTHS):
        yield Case(label, (x, None, weight, 1, EPS, False))
    for label, x, weight in _operands(dtype, (4096,)):
        yield Case(f"{label} llama", (x, None, weight, 1, EPS, True))
        yield Case(f"{label} residual", (x, x, weight, 1, EPS, False))


def fused_add_rms_norm(dtype: torch.dtype) -> Iterator[Case]:
    for label, x, weight in _operands(dtype, (4096, 16384, 32768)):
        yield Case(label, (x, x, weight, 1, EPS))


def rms_norm_backward(dtype: torch.dtype) -> Iterator[Case]:
    for label, x, weight in _operands(dtype, _WIDTHS):
        rstd = dense(x.shape[:1], torch.float32)
        yield Case(label, (x, None, x, weight, rstd, 1, True))
        if x.shape[1] in (4096, 8192):
            yield Case(f"{label} residual", (x, x, x, weight, rstd, 1, True))


# LayerNorm from BERT's width to rows that no program can hold.


_LAYER_WIDTHS = (768, 8192, 65536)
_FUSED_WIDTHS = (1024, 8192)
_LAYER_ELEMENTS = 2**26
_EVERY_GRADIENT = [True, True, True]


def _layer_operands(
    dtype: torch.dtype, widths: tuple[int, ...], tiny: bool
) -> Iterator[tuple[str, TensorSpec, TensorSpec, TensorSpec]]:
    """A label, an input, a parameter and a statistic."""
    for rows, width in [(9, 96)] if tiny else [(_LAYER_ELEMENTS // width, width) for width in widths]:
        x, statistic = dense((rows, width), dtype), dense((rows, 1), math_dtype(dtype))
        yield f"width {width}", x, dense((width,), dtype), statistic


def layer_norm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, parameter, _ in _layer_operands(dtype, _LAYER_WIDTHS, tiny):
        yield Case(label, (x, list(parameter.shape), parameter, parameter, EPS))
    if not tiny:
        yield Case("few wide rows", (x.narrow(0, 0, 8), list(parameter.shape), parameter, parameter, EPS))


def layer_norm_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, parameter, statistic in _layer_operands(dtype, _LAYER_WIDTHS, tiny):
        yield Case(
            label, (x, x, list(parameter.shape), statistic, statistic, parameter, parameter, _EVERY_GRADIENT)
        )


def skip_layer_norm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, parameter, _ in _layer_operands(dtype, _FUSED_WIDTHS, tiny):
        yield Case(label, (x, x, parameter, parameter, 1, EPS, False, True))


def skip_layer_norm_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, parameter, statistic in _layer_operands(dtype, _FUSED_WIDTHS, tiny):
        yield Case(label, (x, None, x, parameter, parameter, statistic, statistic, 1, _EVERY_GRADIENT))


# Batch norm in ResNet-50 and group norm in a diffusion U-Net.


_RESNET = (64, 256, 56, 56)
_UNET = (16, 320, 64, 64)
_TINY = (3, 64, 4, 4)
_GROUPS = 32
_MOMENTUM = 0.1


def _images(shape: tuple[int, ...], dtype: torch.dtype, tiny: bool) -> Iterator[tuple[str, TensorSpec]]:
    yield "contiguous", dense(_TINY if tiny else shape, dtype)
    if not tiny:
        yield "channels-last", dense(shape, dtype, channels_last_order(4))


def _per_channel(x: TensorSpec) -> TensorSpec:
    return dense(x.shape[1:2], math_dtype(x.dtype))


def batch_norm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x in _images(_RESNET, dtype, tiny):
        yield Case(label, (x, *[_per_channel(x)] * 4, True, _MOMENTUM, EPS))
    if not tiny:
        yield Case(f"{label} inference", (x, *[_per_channel(x)] * 4, False, _MOMENTUM, EPS))


def batch_norm_no_stats(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x = next(_images(_RESNET, dtype, tiny))
    yield Case(label, (x, _per_channel(x), _per_channel(x), True, _MOMENTUM, EPS))


def batch_norm_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x in _images(_RESNET, dtype, tiny):
        yield Case(label, (x, x, *[_per_channel(x)] * 5, True, EPS, _EVERY_GRADIENT))


def _sizes(x: TensorSpec) -> tuple[int, ...]:
    return *x.shape[:2], x.shape[2] * x.shape[3], _GROUPS


def group_norm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x = next(_images(_UNET, dtype, tiny))
    parameter = dense(x.shape[1:2], dtype)
    yield Case(label, (x, parameter, parameter, *_sizes(x), EPS))


def group_norm_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x = next(_images(_UNET, dtype, tiny))
    statistic = dense((x.shape[0], _GROUPS), dtype)
    yield Case(label, (x, x, statistic, statistic, dense(x.shape[1:2], dtype), *_sizes(x), _EVERY_GRADIENT))
