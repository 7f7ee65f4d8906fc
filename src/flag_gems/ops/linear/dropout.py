"""Dropout with PyTorch's own draws, also where the input holds only some rows of a padded batch."""

import contextlib
import threading
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor


class _Thread(threading.local):
    picked: tuple[Tensor, int] | None = None


_thread = _Thread()


@contextlib.contextmanager
def drawing_for(rows: Tensor, total: int) -> Iterator[None]:
    """Meanwhile an input is these `rows` of `total`. Masks are drawn for all, so a seed keeps its numbers."""
    before, _thread.picked = _thread.picked, (rows, total)
    try:
        yield
    finally:
        _thread.picked = before


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if _thread.picked is None or not (training and 0 < p < 1):
        return F.dropout(input, p, training, inplace)
    return dropout_with_mask(input, p)[0]


def dropout_with_mask(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    if _thread.picked is None:
        return _draw(x, p)
    rows, total = _thread.picked
    # The mask depends on the input's size and dtype, but not on its values.
    mask = _draw(x.new_empty((total, x.numel() // len(rows))), p)[1].index_select(0, rows).view(x.shape)
    return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - p)), mask


def _draw(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """On the CPU, `F.dropout` is made of other ops than `native_dropout`."""
    if not x.is_cpu and x.numel():
        return torch.native_dropout(x, p, True)
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * kept / (1 - p), kept.bool()
