"""Compiler options that only some of Triton's code generators take."""

import functools
import importlib
from collections.abc import Mapping

from flag_gems.backends import Target


def subnormal_options(target: Target) -> Mapping[str, bool]:
    """By default NVIDIA's math library flushes subnormals, so that floor(-1e-40) is 0. PyTorch's does not."""
    return {"enable_reflect_ftz": False} if target.compiler == "cuda" and _has_ftz_option() else {}


@functools.cache
def _has_ftz_option() -> bool:
    try:
        compiler = importlib.import_module("triton.backends.nvidia.compiler")
    except ImportError:  # A fork that plans for an NVIDIA chip, and cannot compile for one.
        return False
    return hasattr(compiler.CUDAOptions, "enable_reflect_ftz")
