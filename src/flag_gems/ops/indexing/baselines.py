"""Indices for the benchmarks: spread over the table, and distinct where the order of writes matters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.baseline import Work, declare_baseline, plain_baseline
from flag_gems.runtime.specs import TensorSpec


def _draw(index: Tensor, size: int) -> None:
    """Each run along the last dimension repeats no index before it has used all."""
    index = index[tuple(slice(None if stride else 1) for stride in index.stride())]
    count = index.shape[-1] if index.shape[-1] > 1 else index.numel()
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randperm(max(size, count), generator=generator)[:count] % size
    index.copy_(drawn.view(index.shape) if count == index.numel() else drawn)


def _along(x: Tensor, dim: int, index: Tensor, *rest: Any) -> None:
    _draw(index, x.shape[dim])


def _subscripts(x: Tensor, subscripts: Sequence[Tensor], *rest: Any) -> None:
    for size, subscript in zip(x.shape, subscripts, strict=False):
        if subscript is not None:
            _draw(subscript, 2 if subscript.dtype == torch.bool else size)


def _mask(x: Tensor, mask: Tensor, source: Tensor) -> None:
    _draw(mask, 2)
    if source.numel() < x.numel():  # Selecting more than it has would be a device assertion.
        selected = mask.flatten().cumsum(0).view(mask.shape) * (x.numel() // mask.numel())
        mask.logical_and_(selected <= source.numel())


def _tokens(grad: Tensor, indices: Tensor, num_weights: int, *rest: Any) -> None:
    _draw(indices, num_weights)


def _bags(weight: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> None:
    _draw(indices, len(weight))
    offsets.copy_(torch.arange(len(offsets)) * (len(indices) // len(offsets)))


_MAKERS: dict[Callable[..., None], Sequence[str]] = {
    _along: ("gather", "index_select", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"),
    _subscripts: ("index", "index_put_impl_"),
    _mask: ("masked_scatter_",),
    _tokens: ("embedding_dense_backward",),
    _bags: ("embedding_bag", "embedding_bag_forward_only"),
}


# Lookups and updates touch only the elements that are named.


def _looked_up(work: Work, x: TensorSpec, *_: Any, **__: Any) -> Work:
    return replace(work, read=work.read - max(x.nbytes - work.written, 0))


def _bagged(work: Work, weight: TensorSpec, indices: TensorSpec, *_: Any) -> Work:
    unread_rows = max(weight.shape[0] - indices.numel, 0)
    return replace(work, read=work.read - unread_rows * weight.shape[1] * weight.dtype.itemsize)


def _put(
    work: Work, x: TensorSpec, subscripts: Any, values: TensorSpec, accumulate: bool = False, *_: Any
) -> Work:
    """Memory moves in whole sectors, so a mask of every other element touches all of x."""
    touched = (
        x.nbytes if any(y and y.dtype == torch.bool for y in subscripts) else min(values.nbytes, x.nbytes)
    )
    return replace(work, read=work.read - x.nbytes + touched * accumulate, written=touched)


def _half_scattered(work: Work, x: TensorSpec, mask: TensorSpec, source: TensorSpec) -> Work:
    moved = min(x.nbytes // 2, source.nbytes)
    return replace(work, read=mask.nbytes + moved, written=moved)


_WORK: dict[str, Callable[..., Work]] = {
    "gather": _looked_up,
    "index": _looked_up,
    "index_select": _looked_up,
    "embedding_bag": _bagged,
    "embedding_bag_forward_only": _bagged,
    "index_put_impl_": _put,
    "masked_scatter_": _half_scattered,
}

for _make_valid, _names in _MAKERS.items():
    for _name in _names:
        _details = {"work": _WORK[_name]} if _name in _WORK else {}
        declare_baseline(OPS[_name], plain_baseline(OPS[_name], make_valid=_make_valid, **_details))
