# mypy: allow-untyped-defs, allow-incomplete-defs
"""1 - p for a scalar near 1, on chips with no fp64."""

import triton
import triton.language as tl


@triton.jit
def complement(p, bits):
    """`bits` are p's as a double. Rounding 0.999 to fp32 would cost 1 - p two of its seven digits."""
    if p.dtype == tl.float64:
        result = 1 - p
    else:
        # From 0.5 to 1 doubles are 2^-53 apart, so the difference of their bits is the difference.
        steps = 0x3FF0000000000000 - tl.cast(bits, tl.int64)
        result = tl.where(p > 0.5, steps.to(tl.float32) * 2.0**-53, 1 - p)
    return result
