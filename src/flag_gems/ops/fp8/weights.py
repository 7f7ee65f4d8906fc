"""Frozen weights are quantised once, and again after anything may have changed them.

A write shows in a tensor's version, unless it goes through `.data`, as PEFT's merging does, or through
another tensor on the same memory, as FSDP's gathering does. So while there are copies, any use of a
parameter's `.data` makes its copy stale, and a weight that shares its memory gets none.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.ops.fp8.rows import Fp8Rows, quantize_rows
from flag_gems.ops.fp8.transpose_ops import transposed
from flag_gems.runtime import parameter_data
from flag_gems.runtime.torch_adapter import dispatch_mode_count, is_only_user_of_its_storage, version_of
from flag_gems.runtime.tracing import is_capturing

_KEPT = "flag_gems_fp8_weight"


@dataclass(eq=False)
class _Copy:
    """It is an attribute of the weight's storage, and so is freed with that."""

    rows: Fp8Rows | None = None
    state: tuple[Any, ...] | None = None
    """Of the weight when it was quantised. None if it may have changed."""


class _Thread(threading.local):
    recorded: Mapping[int, Fp8Rows] | None = None


_thread = _Thread()
_copies: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()
"""By their weights' ids."""


class Weight:
    """One weight as the operand of a forward pass, and then of its backward pass, each along its sum.

    One of the two is the stored rows, and the other their transpose. Rows that are no frozen weight's copy
    wait between the passes only if `may_wait`, and never for a weight that is gathered, as under FSDP.
    """

    def __init__(self, may_wait: bool, is_transposed: bool) -> None:
        self._may_wait, self._is_transposed = may_wait, is_transposed
        self._rows: Fp8Rows | None = None

    def forward(self, weight: Tensor) -> Fp8Rows:
        rows = self._stored_rows(weight)
        return transposed(rows) if self._is_transposed else rows

    def backward(self, weight: Tensor) -> Fp8Rows:
        rows, self._rows = self._rows or _quantize(weight), None
        return rows if self._is_transposed else transposed(rows)

    def release(self) -> None:
        """Autograd's graph outlives its backward pass."""
        self._rows = None

    def _stored_rows(self, weight: Tensor) -> Fp8Rows:
        if _thread.recorded is not None:
            self._rows = _thread.recorded.get(id(weight))
        elif not (dispatch_mode_count() or is_capturing()):  # The script's own graph would read a stale copy.
            self._rows = _copy_of(weight)
        if self._rows:
            return self._rows
        is_whole = _thread.recorded is not None or is_only_user_of_its_storage(weight)
        rows = _quantize(weight)
        self._rows = rows if self._may_wait and is_whole else None
        return rows


def refreshed(weights: Sequence[Tensor]) -> dict[int, Fp8Rows]:
    """The copies that these already have, by their ids, brought up to date at the same addresses."""
    found = ((id(x), _copy_of(x)) for x in weights if id(x) in _copies) if _copies else ()
    return {key: rows for key, rows in found if rows}


@contextlib.contextmanager
def using(copies: Mapping[int, Fp8Rows]) -> Iterator[None]:
    """For a graph whose every replay follows `refreshed`. Other weights are quantised inside it."""
    before, _thread.recorded = _thread.recorded, copies
    try:
        yield
    finally:
        _thread.recorded = before


def release() -> None:
    for copy in list(_copies.values()):
        copy.rows = copy.state = None
    _copies.clear()
    parameter_data.unwatch(_EXPIRY)
    parameter_data.restore_if_unwatched()


def _quantize(weight: Tensor) -> Fp8Rows:
    values, scales = quantize_rows(weight)
    if weight.ndim == 2:
        return Fp8Rows(values, scales)
    return Fp8Rows(values.view(weight.shape), scales.view(*weight.shape[:-1], 1))


def _copy_of(weight: Tensor) -> Fp8Rows | None:
    if type(weight) is not nn.Parameter or weight.is_inference():
        return None
    attributes = vars(weight.untyped_storage())
    copy: _Copy | None = attributes.get(_KEPT)
    state = id(weight), weight.data_ptr(), version_of(weight), weight.shape, weight.stride(), weight.dtype
    if copy and copy.state == state and not weight.requires_grad:
        return copy.rows
    if weight.requires_grad or not is_only_user_of_its_storage(weight):
        attributes.pop(_KEPT, None)
        return None
    copy = _copies[id(weight)] = attributes.setdefault(_KEPT, _Copy())
    parameter_data.watch(_EXPIRY)
    with torch.inference_mode(False), torch.no_grad():
        rows = _quantize(weight)
        if copy.rows and copy.rows.values.shape == weight.shape:
            rows = Fp8Rows(*(old.copy_(new) for old, new in zip(copy.rows, rows, strict=True)))
    copy.rows, copy.state = rows, state
    return rows


class _Expiry:
    def before_data_is_used(self, parameter: nn.Parameter) -> None:
        if copy := _copies.get(id(parameter)):
            copy.state = None


_EXPIRY = _Expiry()
