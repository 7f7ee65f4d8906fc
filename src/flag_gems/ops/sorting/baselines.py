"""Equal elements may come in any order, so indices are judged by what they select."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.sorting.ops import histc
from flag_gems.runtime.baseline import declare_baseline, plain_baseline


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
