"""Writes a launch down as the extension's CUDA launcher takes it."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from flag_gems.dispatch.cpp.extension import native
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.scalars import DoubleBits
from flag_gems.runtime.specs import ScalarSpec, TensorSpec
from flag_gems.runtime.triton_adapter.machine_launch import map_layout, plain_kernel
from flag_gems.runtime.triton_adapter.parameters import TensorMap, machine_parameters

_REALS = {"fp32": ctypes.c_float, "fp64": ctypes.c_double}
_INTEGERS = {f"{sign}{bits}" for sign in "iu" for bits in (1, 8, 16, 32, 64)}
_SCALARS = {(bool, "i1"): "u1", (bool, "u1"): "u1", (int, "i64"): "i64", (DoubleBits, "i64"): "fp64"}
_SCALARS |= {(float, kind): kind for kind in _REALS}


def cuda_launcher(
    launch: Launch, compiled: Any, device: torch.device, warp_size: int, scratch: Callable[[int], int]
) -> Any:
    """None for a launch that only Triton's launcher gets right. `scratch(bytes)` gives a new slot."""
    cpp, kernel = native(), plain_kernel(compiled)
    if kernel is None:
        return None
    parameters = [_parameter(kind, value) for kind, value in machine_parameters(launch, compiled)]
    if None in parameters:
        return None
    # Triton ends every kernel's parameters with these two. The driver ignores those that a fork lacks.
    null = cpp.Constant(0)
    parameters += [
        cpp.Pointer(scratch(kernel.scratch * launch.programs), 0) if kernel.scratch else null,
        null,
    ]
    facts = cpp.KernelFacts(
        kernel.name,
        kernel.folder,
        kernel.function,
        device.index or 0,
        kernel.warps,
        warp_size,
        kernel.shared_memory,
    )
    try:
        return cpp.cuda_launcher(facts, launch.programs, parameters, compiled)
    except ValueError:  # Too many parameters, or a launch that libtriton_jit would get wrong.
        return None


def _parameter(kind: str, value: Any) -> Any:
    cpp = native()
    match value:
        case TensorSpec():
            return _pointer(value)
        case TensorMap():
            return cpp.Descriptor(_pointer(value.spec.tensor), cpp.TensorMapLayout(*map_layout(value)))
        case ScalarSpec() if (value.kind, kind) in _SCALARS:
            return cpp.Scalar(value.slot, getattr(cpp.ScalarType, _SCALARS[value.kind, kind]))
        case int() | float() if kind in _REALS:
            return cpp.Constant(int.from_bytes(_REALS[kind](value), "little"))
        case int() if kind in _INTEGERS:
            return cpp.Constant(value % 2**64)
    return None


def _pointer(tensor: TensorSpec) -> Any:
    return native().Pointer(tensor.slot, tensor.offset * tensor.dtype.itemsize)
