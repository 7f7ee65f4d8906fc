"""The fused losses on one chunk of Llama 3's logits."""

from collections.abc import Iterator

import torch

from flag_gems.ops.loss.cases import IGNORED, logits
from flag_gems.ops.loss.totals import MEAN
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense

_PLAIN = (IGNORED, 0.0, 0.0, 0.0, 1.0)
_EVERY_OPTION = (IGNORED, 0.1, 30.0, 1e-4, 0.5)
_HIDDEN = 2048


def cross_entropy(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x, target = logits(dtype, tiny)
    yield Case(label, (x, target, None, MEAN, True, *_PLAIN))
    yield Case(f"{label} options", (x, target, dense(x.shape[1:], dtype), MEAN, True, *_EVERY_OPTION))


def cross_entropy_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for case in cross_entropy(dtype, tiny):
        x, target, weight, _, _, *options = case.args
        scalar, lse = dense((), math_dtype(dtype)), dense(target.shape, math_dtype(dtype))
        yield Case(case.label, (scalar, x, target, weight, lse, scalar, *options))


def cross_entropy_in_place(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    label, x, target = logits(dtype, tiny)
    yield Case(label, (x, None, target, None, *_PLAIN))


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
