"""What a planner may know of a run-time scalar: its type, and the range that it lies in."""

import math
import struct
from bisect import bisect_left, bisect_right

import torch

from flag_gems.runtime.specs import ScalarSpec

Scalar = ScalarSpec | float
"""A run-time scalar, or a plain number: a constant, or an argument left at its default."""

_LARGEST = (65504.0, 2.0**63, torch.finfo(torch.bfloat16).max, torch.finfo(torch.float32).max, math.inf)
_INTEGERS = (-(2**31), -32768, -255, -128, -1, 0, 1, 127, 255, 32767, 2**31 - 1)
EDGES = tuple(sorted(map(float, (*_INTEGERS, *_LARGEST, *(-edge for edge in _LARGEST)))))
"""Where ATen starts to treat a scalar differently: 0 and 1 have meanings, and the rest overflow a dtype.

cpp/src/core/key.cpp has the same list.
"""


def scalar_spec(slot: int, value: float) -> ScalarSpec:
    if value != value:
        return ScalarSpec(slot, float, math.nan, math.nan)
    low, high = EDGES[bisect_right(EDGES, value) - 1], EDGES[bisect_left(EDGES, value)]
    return ScalarSpec(slot, type(value), low, high)


def kind_of(scalar: Scalar) -> type:
    return scalar.kind if isinstance(scalar, ScalarSpec) else type(scalar)


def bounds(scalar: Scalar) -> tuple[float, float]:
    return (scalar.low, scalar.high) if isinstance(scalar, ScalarSpec) else (scalar, scalar)


def within(scalar: Scalar, least: float, most: float = math.inf) -> bool:
    """Exact when both limits are among EDGES. NaN is within nothing."""
    low, high = bounds(scalar)
    return least <= low and high <= most


def fits(scalar: Scalar, dtype: torch.dtype) -> bool:
    """Whether ATen would convert it to `dtype` with no overflow error."""
    if dtype == torch.bool:
        return True
    low, high = bounds(scalar)
    if dtype.is_floating_point:
        largest = math.inf if dtype == torch.float64 else torch.finfo(dtype).max
        return low != low or (low == high and math.isinf(low)) or within(scalar, -largest, largest)
    limits = torch.iinfo(dtype)
    wraps = dtype == torch.uint8 and kind_of(scalar) is not float
    most = 2**63 if dtype == torch.int64 else limits.max
    return within(scalar, -255 if wraps else limits.min, most) and low < 2**63


class DoubleBits(int):
    """A kind of scalar: a float's 64 bits, as an integer. Triton rounds a float argument to 32."""

    def __new__(cls, value: float) -> int:  # type: ignore[misc]
        return struct.unpack("q", struct.pack("d", value))[0]
