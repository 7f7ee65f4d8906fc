"""Whether Gluon, Triton's lower-level language, is the one that our kernels were checked with."""

import functools
import importlib
from typing import Any

import triton

from flag_gems.backends.backend import installed_version

CHECKED_VERSION = "3.6.0"
"""Gluon is experimental, and only a GPU can show that a compiler keeps a kernel's barriers right."""


@functools.cache
def why_no_gluon() -> str | None:
    if triton.__version__.partition("+")[0] != CHECKED_VERSION or installed_version("flagtree"):
        return f"its Gluon kernels have been checked only with stock Triton {CHECKED_VERSION}"
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter cannot run Gluon"
    try:
        importlib.import_module("flag_gems.runtime.triton_adapter.gluon_builtins")
    except (ImportError, AttributeError) as error:
        return f"this Triton's Gluon differs: {error}"
    return None


def gluon_descriptor(base: Any, shape: list[int], strides: list[int], block: list[int], swizzle: int) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(swizzle, 8 * base.dtype.itemsize, len(block))
    return TensorDescriptor(base, shape, strides, block, layout)
