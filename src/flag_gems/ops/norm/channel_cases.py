"""Batch norm in ResNet-50 and group norm in a diffusion U-Net."""

from collections.abc import Iterator

import torch

from flag_gems.ops.layout.formats import channels_last_order
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense

_RESNET = (64, 256, 56, 56)
_UNET = (16, 320, 64, 64)
_TINY = (3, 64, 4, 4)
_GROUPS = 32
_MOMENTUM = 0.1
_EPS = 1e-5
_EVERY_GRADIENT = [True, True, True]


def _images(shape: tuple[int, ...], dtype: torch.dtype, tiny: bool) -> Iterator[tuple[str, TensorSpec]]:
    yield "contiguous", dense(_TINY if tiny else shape, dtype)
    if not tiny:
        yield "channels-last", dense(shape, dtype, channels_last_order(4))


def _per_channel(x: TensorSpec) -> TensorSpec:
    return dense(x.shape[1:2], math_dtype(x.dtype))


def batch_norm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x in _images(_RESNET, dtype, tiny):
        yield Case(label, (x, *[_per_channel(x)] * 4, True, _MOMENTUM, _EPS))
    if not tiny:
        yield Case(f"{label} inference", (x, *[_per_channel(x)] * 4, False, _MOMENTUM, _EPS))


def batch_norm_no_stats(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x = next(_images(_RESNET, dtype, tiny))
    yield Case(label, (x, _per_channel(x), _per_channel(x), True, _MOMENTUM, _EPS))


def batch_norm_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x in _images(_RESNET, dtype, tiny):
        yield Case(label, (x, x, *[_per_channel(x)] * 5, True, _EPS, _EVERY_GRADIENT))


def _sizes(x: TensorSpec) -> tuple[int, ...]:
    return *x.shape[:2], x.shape[2] * x.shape[3], _GROUPS


def group_norm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x = next(_images(_UNET, dtype, tiny))
    parameter = dense(x.shape[1:2], dtype)
    yield Case(label, (x, parameter, parameter, *_sizes(x), _EPS))


def group_norm_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x = next(_images(_UNET, dtype, tiny))
    statistic = dense((x.shape[0], _GROUPS), dtype)
    yield Case(label, (x, x, statistic, statistic, dense(x.shape[1:2], dtype), *_sizes(x), _EVERY_GRADIENT))
