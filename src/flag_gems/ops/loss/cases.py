"""Losses over a language model's vocabulary and over a batch of images."""

from collections.abc import Iterator

import torch

from flag_gems.ops.loss.totals import MEAN
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense

IGNORED = -100


def logits(dtype: torch.dtype, tiny: bool) -> tuple[str, TensorSpec, TensorSpec]:
    rows, classes = (9, 96) if tiny else (4096, 128256)
    return f"vocabulary {classes}", dense((rows, classes), dtype), dense((rows,), torch.int64)


def nll_loss(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x, target = logits(dtype, tiny)
    yield Case(label, (x, target, None, MEAN, IGNORED))


def nll_loss_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x, target = logits(dtype, tiny)
    yield Case(label, (dense((), dtype), x, target, None, MEAN, IGNORED, dense((), dtype)))


def _images(dtype: torch.dtype, tiny: bool) -> TensorSpec:
    return dense((9, 96) if tiny else (64, 3, 512, 512), dtype)


def elementwise(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    x = _images(dtype, tiny)
    yield Case("mean", (x, x))


def mse_loss_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    x = _images(dtype, tiny)
    yield Case("mean", (dense((), dtype), x, x, MEAN))


def smooth_l1_loss_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    x = _images(dtype, tiny)
    yield Case("mean", (dense((), dtype), x, x, MEAN, 1.0))


def binary_cross_entropy_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    x = _images(dtype, tiny)
    yield Case("mean", (dense((), dtype), x, x, None, MEAN))
