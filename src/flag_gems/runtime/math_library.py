# mypy: allow-untyped-defs
"""Math that `triton.language` lacks: `libdevice`, wherever this Triton keeps it, and two more."""

import importlib
import importlib.util
from typing import Any

import triton
import triton.language as tl

from flag_gems.backends.catalog import catalog

_STOCK = "triton.language.extra.libdevice"


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


# A fork's library exists only in that fork, so the installed compiler decides, with or without its chip.
_FORKS = sorted({target.math_library for target in catalog().targets.values()} - {_STOCK})
libdevice: Any = importlib.import_module(next(filter(_is_installed, _FORKS), _STOCK))

WHOLE_LIBRARY = tl.constexpr(hasattr(libdevice, "rint"))
"""False where it only adds a few functions to `tl`'s. Ascend's has no working `fmod` or `atan2`."""
precise: Any = libdevice if WHOLE_LIBRARY else tl
"""Has an `exp` that is good to the last bits. NVIDIA's `tl.exp` is quicker, and loses some on large input."""


# In fewer instructions than libdevice's, which branches on special values at every element.


@triton.jit
def log1p_in_range(x):
    """For -1 < x < 2^126. In fp32 it is within two steps, and has no branch."""
    if x.dtype == tl.float32:
        # 1 + x = 2^e * (1 + m), with 1 + m between sqrt(1/2) and sqrt(2). e stays in the exponent's bits.
        e = ((1 + x).to(tl.int32, bitcast=True) - 0x3F3504F3) & -0x800000
        scale = (0x3F800000 - e).to(tl.float32, bitcast=True)
        m = x * scale + (scale - 1)
        # A minimax fit of (log1p(m) - m) / m^2.
        fit = -0.16570494 + m * (0.14917998 + m * (-0.14307651 + m * 0.08734938))
        fit = -0.4999999 + m * (0.3333395 + m * (-0.25001755 + m * (0.1996207 + m * fit)))
        result = e.to(tl.float32) * (0.6931471805599453 * 2.0**-23) + (m + m * (m * fit))
    else:
        result = libdevice.log1p(x)
    return result


@triton.jit
def atan_in_range(x):
    """For 0 <= x <= 1. In fp32 it is within two steps, and has no branch."""
    if x.dtype == tl.float32:
        # A minimax fit of (atan(x) - x) / x^3.
        s = x * x
        fit = -0.075522125 + s * (0.04321184 + s * (-0.016367914 + s * 0.0029206886))
        fit = -0.33333153 + s * (0.19993773 + s * (-0.14211056 + s * (0.10666004 + s * fit)))
        result = x + x * (s * fit)
    else:
        result = libdevice.atan(x)
    return result
