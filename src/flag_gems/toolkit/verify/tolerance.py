"""How far from the float64 result rounding alone can put each element."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ROUNDINGS = {4: 16, 8: 256}
"""By bytes. Narrower types have a wider accumulator, and get two."""
_TIMES_PYTORCHS_ERROR, _TIMES_SENSITIVITY = 4, 32
_MOST_SENSITIVITY = 1e-3
"""Of an element's scale. More than this is a step in the function, not rounding."""


def allowed_error(
    exact: Tensor, native: Tensor, nearby: Sequence[Any], inputs: Sequence[torch.dtype]
) -> Tensor:
    """`nearby` are exact results of inputs that were moved by one rounding of an accumulator."""
    if not native.is_floating_point():
        return torch.zeros(exact.shape, dtype=torch.float64)
    exact = exact.double()
    floats = [dtype for dtype in (native.dtype, *inputs) if dtype.is_floating_point]
    coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
    sizes = exact[exact.isfinite() & (exact != 0)].abs()
    # An element that came out small by cancelling has the error of a typical one.
    scale = _finite(exact.abs()) + (sizes.median() if sizes.numel() else 0) + torch.finfo(native.dtype).tiny
    moved = torch.stack([exact, *(x.double() for x in nearby if x.shape == exact.shape)]) - exact
    return (
        scale * (_ROUNDINGS.get(coarsest.itemsize, 2) * torch.finfo(coarsest).eps)
        + _TIMES_PYTORCHS_ERROR * _finite((native.double() - exact).abs())
        + torch.minimum(_TIMES_SENSITIVITY * _finite(moved.abs()).amax(0), _MOST_SENSITIVITY * scale)
    )


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(nan=0, posinf=0)
