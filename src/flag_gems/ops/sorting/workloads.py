"""Sorts and lookups at real models' shapes, and what they are timed beside."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.sorting.ops import histc
from flag_gems.runtime.baseline import declare_baseline, plain_baseline
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Ordering as sampling and expert routing use it.

dense = TensorSpec.dense

_LOGITS = (64, 128256)


def sort_cases(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    shapes = {"rows": (2, 150)} if tiny else {"vocabulary": _LOGITS, "experts": (16384, 64)}
    for label, shape in shapes.items():
        yield Case(label, (dense(shape, dtype),), {"stable": True})


def topk_cases(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    if tiny:
        yield Case("routing", (dense((4, 8), dtype), 2))
        return
    yield Case("routing", (dense((16384, 256), dtype), 8))
    yield Case("sampling", (dense(_LOGITS, dtype), 50))


def _tokens(dtype: torch.dtype, tiny: bool) -> TensorSpec:
    return dense((2, 20) if tiny else (64, 8192), dtype)


def isin(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("stop tokens", (_tokens(dtype, tiny), dense((3,), dtype)))
    if not tiny:
        yield Case("banned tokens", (_tokens(dtype, tiny), dense((100,), dtype)))


def scalar_in_tensor(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("stop tokens", (2, dense((3,), dtype)))


def tensor_in_scalar(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("stop token", (_tokens(dtype, tiny), 2))


def histc_cases(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("tokens by expert", (_tokens(dtype, tiny), 64, 0, 63))


# Equal elements may come in any order, so indices are judged by what they select.


def _selected(results: Sequence[Tensor], x: Tensor, dim: int) -> list[Tensor]:
    """The values, those that the indices point to, and where an index is repeated."""
    values, indices = results
    repeats = indices.sort(dim).values.diff(dim=dim) == 0 if x.ndim else indices
    return [values, x.gather(dim, indices), repeats]


def _comparable_sort(
    results: Sequence[Tensor], x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> Sequence[Tensor]:
    return results if stable else _selected(results, x, dim)


def _comparable_topk(
    results: Sequence[Tensor], x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True
) -> Sequence[Tensor]:
    selected = _selected(results, x, dim)
    return selected if in_order else [part.sort(dim).values for part in selected]


def _stock_histc(x: Tensor, *options: Any) -> Tensor:
    """CUDA has no kernel for half types, and the CPU's stops counting early in them."""
    return histc.reference(x.float() if x.is_floating_point() and x.itemsize < 4 else x, *options).to(x.dtype)


declare_baseline(OPS["histc"], replace(plain_baseline(OPS["histc"]), stock=_stock_histc))
declare_baseline(OPS["sort"], plain_baseline(OPS["sort"], comparable=_comparable_sort))
declare_baseline(OPS["topk"], plain_baseline(OPS["topk"], comparable=_comparable_topk))
