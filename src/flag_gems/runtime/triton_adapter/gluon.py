"""Whether Gluon, Triton's lower-level language, is the one that our kernels were checked with."""

import functools
import pkgutil
from typing import Any

import triton

from flag_gems.backends.backend import installed_version

CHECKED_VERSION = "3.6.0"
"""Gluon is experimental, and only a GPU can show that a compiler keeps a kernel's barriers right."""
_NEEDED = (
    "triton._C.libtriton:gluon_ir.GluonOpBuilder.create_async_tma_reduce",
    "triton.experimental.gluon.language:shared_memory_descriptor._reinterpret",
    "triton.experimental.gluon.language:thread_barrier",
    "flag_gems.runtime.triton_adapter.gluon_builtins:tma_add",
)


def why_no_gluon() -> str | None:
    if triton.__version__.partition("+")[0] != CHECKED_VERSION:
        return f"its Gluon kernels have been checked only with Triton {CHECKED_VERSION}"
    return "Triton's interpreter cannot run Gluon" if triton.knobs.runtime.interpret else _what_differs()


@functools.cache
def _what_differs() -> str | None:
    if installed_version("flagtree"):
        return "its Gluon kernels have not been checked with FlagTree"
    try:
        for name in _NEEDED:
            pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        return f"this Triton's Gluon differs: {error}"
    return None


def gluon_descriptor(base: Any, shape: list[int], strides: list[int], block: list[int], swizzle: int) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(swizzle, 8 * base.dtype.itemsize, len(block))
    return TensorDescriptor(base, shape, strides, block, layout)
