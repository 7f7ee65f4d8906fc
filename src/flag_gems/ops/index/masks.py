"""Host code for boolean subscripts, whose result has a shape that depends on the mask's data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def index_by_masks(x: Tensor, subscripts: Sequence[Tensor | None], **out: Tensor) -> Tensor:
    return (aten.index.Tensor_out if out else aten.index.Tensor)(x, _as_indices(subscripts), **out)


def put_by_masks(x: Tensor, subscripts: Sequence[Tensor | None], *rest: Any) -> Tensor:
    return aten._index_put_impl_.default(x, _as_indices(subscripts), *rest)


def _as_indices(subscripts: Sequence[Tensor | None]) -> list[Tensor | None]:
    indices: list[Tensor | None] = []
    for subscript in subscripts:
        if subscript is not None and subscript.dtype == torch.bool:
            indices += subscript.nonzero().unbind(1)
        else:
            indices.append(subscript)
    return indices
