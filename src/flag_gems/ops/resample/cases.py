"""Resizing and sampling at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.ops.pool.cases import halved, images
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec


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
