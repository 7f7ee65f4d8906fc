"""Losses at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.ops.loss.reductions import MEAN
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.sizes import math_dtype

# Losses over a language model's vocabulary and over a batch of images.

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


# The fused losses on one chunk of Llama 3's logits.


PLAIN_OPTIONS = (IGNORED, 0.0, 0.0, 0.0, 1.0)
_EVERY_OPTION = (IGNORED, 0.1, 30.0, 1e-4, 0.5)
_HIDDEN = 2048


def cross_entropy(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x, target = logits(dtype, tiny)
    yield Case(label, (x, target, None, MEAN, True, *PLAIN_OPTIONS))
    yield Case(f"{label} options", (x, target, dense(x.shape[1:], dtype), MEAN, True, *_EVERY_OPTION))


def cross_entropy_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for case in cross_entropy(dtype, tiny):
        x, target, weight, _, _, *options = case.args
        scalar, lse = dense((), math_dtype(dtype)), dense(target.shape, math_dtype(dtype))
        yield Case(case.label, (scalar, x, target, weight, lse, scalar, *options))


def cross_entropy_in_place(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x, target = logits(dtype, tiny)
    yield Case(label, (x, None, target, None, *PLAIN_OPTIONS))


def project_logits(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, rows, classes, hidden = _head(dtype, tiny)
    yield Case(
        label,
        (dense((rows, classes), dtype), dense((rows, hidden), dtype), dense((classes, hidden), dtype), None),
    )


def _head(dtype: torch.dtype, tiny: bool) -> tuple[str, int, int, int]:
    label, x, _ = logits(dtype, tiny)
    return label, x.shape[0], x.shape[1], 32 if tiny else _HIDDEN


def accumulate_product(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, rows, classes, hidden = _head(dtype, tiny)
    operands = (
        dense((classes, hidden), torch.float32),
        dense((classes, rows), dtype, (1, 0)),
        dense((rows, hidden), dtype),
    )
    yield Case(label, (*operands, False))
    yield Case(f"{label} first", (*operands, True))


def scale_gradient(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, _, classes, hidden = _head(dtype, tiny)
    real = math_dtype(dtype)
    yield Case(label, (dense((classes, hidden), real), dense((), real), dense((), real), dense((0,), dtype)))


def divergence(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    logits = dense((5, 70) if tiny else (4096, 128256), dtype)
    for kind in ("kl", "reverse_kl", "js"):
        yield Case(kind, (logits, logits, dense(logits.shape[:1], torch.float32), True, kind, 0.5, 1.0))
