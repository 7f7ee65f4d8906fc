"""Pooling and resizing at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import channels_last_order

# Pooling at real models' shapes.

dense = TensorSpec.dense


def images(dtype: torch.dtype, tiny: bool) -> Iterator[tuple[str, TensorSpec]]:
    """What a ResNet's stem gives, in both layouts."""
    if tiny:
        yield "tiny", dense((2, 3, 8, 8), dtype)
    else:
        yield "stem", dense((64, 64, 112, 112), dtype)
        yield "stem channels last", dense((64, 64, 112, 112), dtype, channels_last_order(4))


def halved(x: TensorSpec, dtype: torch.dtype | None = None) -> TensorSpec:
    return dense((*x.shape[:2], x.shape[2] // 2, x.shape[3] // 2), dtype or x.dtype, x.order)


def _clip(dtype: torch.dtype, tiny: bool) -> TensorSpec:
    return dense((2, 3, 4, 6, 6) if tiny else (8, 128, 16, 56, 56), dtype)


def avg_pool2d(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(label, (x, [2, 2])) for label, x in images(dtype, tiny))


def avg_pool2d_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x in images(dtype, tiny):
        yield Case(label, (halved(x), x, [2, 2], [2, 2], [0, 0], False, True, None))


def avg_pool3d(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("video", (_clip(dtype, tiny), [2, 2, 2]))


def adaptive_avg_pool2d(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("vgg head", (dense((2, 3, 10, 10) if tiny else (256, 512, 10, 10), dtype), [7, 7]))


def adaptive_avg_pool2d_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for case in adaptive_avg_pool2d(dtype, tiny):
        x, size = case.args
        yield Case(case.label, (dense((*x.shape[:2], *size), dtype), x))


def adaptive_avg_pool3d(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("video", (_clip(dtype, tiny), [3, 4, 4] if tiny else [8, 14, 14]))


def max_pool2d(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(label, (x, [3, 3], [2, 2], [1, 1])) for label, x in images(dtype, tiny))


def max_pool2d_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, x in images(dtype, tiny):
        yield Case(label, (halved(x), x, [3, 3], [2, 2], [1, 1], [1, 1], False, halved(x, torch.int64)))


def max_pool3d(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("video", (_clip(dtype, tiny), [2, 2, 2]))


def col2im(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    batch, channels, side = (2, 2, 6) if tiny else (32, 64, 56)
    columns = dense((batch, channels * 9, side * side), dtype)
    yield Case("3x3 patches", (columns, [side, side], [3, 3], [1, 1], [1, 1], [1, 1]))


# Resizing and sampling at real models' shapes.


def nearest(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(label, (halved(y), list(y.shape[2:]))) for label, y in images(dtype, tiny))


def nearest_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(label, (y, list(y.shape[2:]), list(halved(y).shape))) for label, y in images(dtype, tiny))


def bilinear(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(case.label, (*case.args, False)) for case in nearest(dtype, tiny))


def bilinear_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(case.label, (*case.args, False)) for case in nearest_backward(dtype, tiny))


def grid_sampler(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    image, grid = ((2, 3, 6, 5), (2, 4, 4, 2)) if tiny else ((16, 32, 100, 150), (16, 9000, 4, 2))
    tensors = TensorSpec.dense(image, dtype), TensorSpec.dense(grid, dtype)
    yield Case("deformable attention", (*tensors, 0, 0, False))
    if not tiny:
        yield Case("bicubic with reflection", (*tensors, 2, 2, True))
        yield Case("nearest with border", (*tensors, 1, 1, False))
