"""`libdevice`: the math functions that `triton.language` lacks, from wherever this Triton keeps them."""

import importlib
import importlib.util
from typing import Any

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
