"""Softmax over attention scores, a vocabulary and an image's classes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

_SCORES = {
    "attention 1024": ((4, 16, 1024, 1024), -1),
    "width 16384": ((4096, 16384), -1),
    "sampling 8 x 128256": ((8, 128256), -1),
}
_LOGITS = {"vocabulary 128256": ((4096, 128256), -1), "segmentation 21": ((16, 21, 512, 512), 1)}
Shapes = dict[str, tuple[tuple[int, ...], int]]


def _inputs(shapes: Shapes, dtype: torch.dtype, tiny: bool) -> Iterator[tuple[str, TensorSpec, int]]:
    for label, (shape, dim) in ({"tiny": ((9, 96), -1)} if tiny else shapes).items():
        yield label, TensorSpec.dense(shape, dtype), dim


def softmax(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(label, (x, dim, False)) for label, x, dim in _inputs(_SCORES, dtype, tiny))


def log_softmax(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(label, (x, dim, False)) for label, x, dim in _inputs(_LOGITS, dtype, tiny))


def safe_softmax(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x, dim = next(_inputs(_SCORES, dtype, tiny))
    yield Case(label, (x, dim))


def softmax_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(label, (x, x, dim, dtype)) for label, x, dim in _inputs(_SCORES, dtype, tiny))


def log_softmax_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    return (Case(label, (x, x, dim, dtype)) for label, x, dim in _inputs(_LOGITS, dtype, tiny))
