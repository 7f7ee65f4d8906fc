"""Decoding calls, apart from the length of their cache, so that one plan serves a whole generation."""

from typing import Any, NamedTuple

from torch import Tensor

from flag_gems.runtime.registry import Growth
from flag_gems.runtime.specs import TensorSpec

GROWING_STRIDE_UNIT = 16
_LONGEST = 2**28


class Sizes(NamedTuple):
    """What the kernel takes at run time."""

    keys: Any
    k_batch: Any
    k_head: Any
    v_batch: Any
    v_head: Any
    mask_batch: Any
    offset: Any


def without_length(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, offset: int = 0
) -> tuple[list[Any], Sizes] | None:
    """k, v and the mask with one key, and their sizes. No planner will check this call."""
    if not (q.ndim == k.ndim == v.ndim == 4 and q.shape[2] == 1 and abs(offset) < _LONGEST):
        return None
    keys, strides = k.shape[2], [x.stride(dim) if x.shape[dim] > 1 else 0 for x in (k, v) for dim in (0, 1)]
    if not 1 < keys == v.shape[2] < _LONGEST or k.stride(3) != 1 or v.stride(3) != 1:
        return None
    if any(stride % GROWING_STRIDE_UNIT for stride in strides):
        return None
    if mask is not None and (mask.ndim != 4 or mask.shape[1:] != (1, 1, keys) or mask.stride(3) != 1):
        return None
    first = [x.as_strided((*x.shape[:2], 1, x.shape[3]), (0, 0, x.stride(2), 1)) for x in (k, v)]
    first_of_mask = None if mask is None else mask.as_strided((len(mask), 1, 1, 1), (0, 0, 0, 1))
    mask_batch = 0 if mask is None or len(mask) == 1 else mask.stride(0)
    sizes = Sizes._make([keys, *(x // GROWING_STRIDE_UNIT for x in strides), mask_batch, offset])
    return [*first, first_of_mask], sizes


def of_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout_p: float, causal: bool, *rest: Any
) -> Growth | None:
    if dropout_p or causal or (found := without_length(q, k, v, mask)) is None:
        return None
    return Growth((q, *found[0], *rest), found[1])


def of_programmable(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Any,
    sinks: Any,
    mask: Any,
    left: Any,
    right: Any,
    offset: int,
    *rest: Any,
) -> Growth | None:
    has_segments = any(isinstance(x, Tensor) for x in rest)
    if has_segments or (found := without_length(q, k, v, mask, offset)) is None:
        return None
    return Growth((q, *found[0], slopes, sinks, left, right, *rest), found[1])


def at_any_length(arguments: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
    """The forward kernel's arguments, with `sizes` in place of this call's."""

    def unbounded(x: TensorSpec) -> TensorSpec:
        """For whoever checks a kernel's addresses, or picks instructions by a tensor's size."""
        return x.view((2**40,), (1,))

    k, v, mask, window = (arguments[name] for name in ("k", "v", "mask", "window"))
    return arguments | {
        "keys": sizes.keys,
        "k": k._replace(base=unbounded(k.base), batch=sizes.k_batch, head=sizes.k_head),
        "v": v._replace(base=unbounded(v.base), batch=sizes.v_batch, head=sizes.v_head),
        "mask": mask._replace(base=unbounded(mask.base), batch=sizes.mask_batch) if mask.base else mask,
        "window": window._replace(offset=sizes.offset),
    }
