"""Convolutions at real models' shapes."""

from collections.abc import Iterator
from typing import Any

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import channels_last_order

dense = TensorSpec.dense

# (image, weight, stride, groups, channels last)
_LAYERS = {
    "resnet 3x3": ((64, 128, 28, 28), (128, 128, 3, 3), 1, 1, True),
    "resnet stem": ((64, 3, 224, 224), (64, 3, 7, 7), 2, 1, False),
    "convnext depthwise": ((64, 192, 28, 28), (192, 1, 7, 7), 1, 192, True),
}
_TINY = {"tiny": ((2, 16, 6, 6), (16, 16, 3, 3), 2, 1, False)}


def _layers(dtype: torch.dtype, tiny: bool) -> Iterator[tuple[str, Any, Any, Any, tuple[Any, ...]]]:
    """The label, the input, the weight, the output, and the arguments from the stride to the groups."""
    for label, (image, weight, stride, groups, last) in (_TINY if tiny else _LAYERS).items():
        order = channels_last_order(4) if last else None
        output = (image[0], weight[0], image[2] // stride, image[3] // stride)
        x, filters, y = (dense(shape, dtype, order) for shape in (image, weight, output))
        yield label, x, filters, y, ([stride] * 2, [weight[2] // 2] * 2, [1, 1], False, [0, 0], groups)


def convolution(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, weight, _, geometry in _layers(dtype, tiny):
        yield Case(label, (x, weight, dense(weight.shape[:1], dtype), *geometry))


def convolution_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x, weight, y, geometry in _layers(dtype, tiny):
        is_first_layer = x.shape[1] == 3
        yield Case(label, (y, x, weight, [weight.shape[0]], *geometry, [not is_first_layer, True, tiny]))
