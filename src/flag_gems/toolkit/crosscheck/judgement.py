"""Whether two results agree. Ours may be about as far from the fp64 result as rounding puts PyTorch's."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_TIMES_PYTORCHS_ERROR = 4
_ROUNDINGS = {2: 2, 4: 16, 8: 256}
"""By bytes. The wider types have no wider accumulator, and nothing more exact to compare fp64 with."""


def layout_difference(got: Tensor | None, wanted: Tensor | None, strides: bool) -> str | None:
    if got is None or wanted is None:
        return (
            None if got is wanted else f"is {'missing' if got is None else 'there, where PyTorch has none'}"
        )
    for name, ours, theirs in (
        ("dtype", got.dtype, wanted.dtype),
        ("shape", list(got.shape), list(wanted.shape)),
        ("strides", _strides(got if strides else wanted), _strides(wanted)),
    ):
        if ours != theirs:
            return f"has {name} {ours}, not {theirs}"
    return None


def _strides(x: Tensor) -> list[int]:
    """Less those that address nothing, on which PyTorch's own kernels differ."""
    return [stride if size > 1 and x.numel() else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def value_difference(
    got: Tensor,
    wanted: Tensor,
    exact: Callable[[], Tensor],
    sensitivity: Callable[[], float],
    step: float,
    fused: bool,
) -> str | None:
    """`sensitivity` is how far the exact result moves when the inputs move by one rounding of an accumulator.

    `step` is the relative spacing of the coarsest dtype in the call. A `fused` op rounds between its steps,
    as PyTorch's fused kernels do and its reference does not, so its error follows its largest value.
    """
    if not got.is_floating_point():
        return _worst(got, wanted, (got != wanted).double())
    ours, theirs = got.double(), wanted.double()
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    limits = torch.finfo(got.dtype)
    close = same | (((ours - theirs).abs() <= limits.eps * theirs.abs()) & theirs.isfinite())
    if close.all():
        return None
    truth = exact().double()
    rounded = truth.to(got.dtype).double()
    close |= (ours == rounded) | (ours.isnan() & rounded.isnan())
    sizes = truth[truth.isfinite() & (truth != 0)].abs()
    # An element that came out small by cancelling has the error of a typical one.
    typical = float(sizes.max() if fused else sizes.median()) if sizes.numel() else 0
    scale = truth.abs() + typical + limits.tiny
    own_error = ((theirs - truth).abs() / scale).nan_to_num(nan=0, posinf=0).max()
    roundings = _ROUNDINGS[2 if step > 1e-4 else 4 if step > 1e-8 else 8]
    allowed = scale * (_TIMES_PYTORCHS_ERROR * own_error + roundings * step)
    excess = ((ours - truth).abs() - allowed).nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(close, 0)
    if (excess > 0).any():
        excess -= 16 * sensitivity()
    return _worst(got, wanted, excess)


def _worst(got: Tensor, wanted: Tensor, excess: Tensor) -> str | None:
    if not (count := int((excess > 0).sum())):
        return None
    place = tuple(int(index) for index in torch.unravel_index(excess.argmax(), excess.shape or (1,)))[
        : got.ndim
    ]
    found = f"at {list(place)} it is {got[place].item()}, and PyTorch has {wanted[place].item()}"
    return f"differs in {count} of {got.numel()} elements; {found}"
