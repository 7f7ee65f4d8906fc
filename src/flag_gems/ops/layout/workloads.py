"""Copies of activations, heads and images."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense


def _matrix(dtype: torch.dtype, tiny: bool) -> TensorSpec:
    return dense((6, 48) if tiny else (16384, 4096), dtype)


def copy(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    x = _matrix(dtype, tiny)
    yield Case("dense", (x, x))
    yield Case("transposed", (x, dense(x.shape, dtype, order=(1, 0))))
    if not tiny:
        heads = (4, 32, 4096, 128)
        yield Case("heads", (dense(heads, dtype), dense(heads, dtype, order=(0, 2, 1, 3))))


def to_copy(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    wanted = torch.bfloat16 if dtype == torch.float32 else torch.float32
    yield Case("cast", (_matrix(dtype, tiny),), {"dtype": wanted})


def fill(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("dense", (_matrix(dtype, tiny), 1))


def arange(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    count = 100 if tiny else 2**15
    yield Case("positions", (0, count, 1), {"out": dense((count,), dtype)})


def flip(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("rows", (_matrix(dtype, tiny), [0]))


def triangle(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("mask", (_matrix(dtype, tiny), 1))


def cat(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    cache = (1, 2, 9, 16) if tiny else (8, 8, 4096, 128)
    yield Case("cache", ([dense(cache, dtype), dense((*cache[:2], 1, cache[3]), dtype)], 2))
    yield Case("norms", ([dense((1,), dtype)] * (5 if tiny else 146), 0))
    if not tiny:
        yield Case("examples", ([dense((1, 3, 224, 224), dtype)] * 64, 0))


def constant_pad(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("rows", (_matrix(dtype, tiny), [0, 0, 3, 5], 0))


def slice_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    grad = _matrix(dtype, tiny)
    rows, width = grad.shape
    yield Case("half", (grad, [rows, 2 * width], 1, width, 2 * width, 1))


def select_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    batch, length, width = (2, 5, 16) if tiny else (128, 512, 1024)
    yield Case("first token", (dense((batch, width), dtype), [batch, length, width], 1, 0))


def border(dims: int, dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    side = 5 if tiny else round(2 ** (18 / dims))
    yield Case("image", (dense((2, 3 if tiny else 64, *[side] * dims), dtype), [1] * (2 * dims)))
