"""What a launch is meant to use, from its arguments and from Triton's IR before any chip is chosen."""

import math
import re
from dataclasses import dataclass

from flag_gems.runtime.plan import Launch
from flag_gems.runtime.specs import ALIGNMENT, DescriptorSpec, TensorSpec
from flag_gems.toolkit.audit.addresses import may_load, scattered_accesses

_DOT = re.compile(r"tt\.dot (.*?) : tensor<(?:\d+x)?(\d+)x\d+x(\w+)> \*")
_ACCESS = re.compile(r"tt\.(load|store) .*?: tensor<((?:\d+x)+)!tt\.ptr<[a-z]+(\d+)")
_DIVISIBILITY = 16
"""Triton learns of an integer argument only whether it is a multiple of this."""
_MINOR = 8
"""A tensor this many times smaller than a launch's largest is a minor part of its traffic."""


@dataclass(frozen=True)
class Dot:
    rows: int
    operand: str
    """The element type in Triton's IR: "bf16"."""
    ieee: bool
    """fp32 that may not be rounded to TF32."""


@dataclass(frozen=True)
class Intent:
    dots: frozenset[Dot]
    half_precision: bool
    """Whether none of its main tensors has more than 16 bits an element, and some tensor has such floats."""
    descriptor_loads: bool
    descriptor_stores: bool
    wide_loads: bool
    """Whether the tensors and the tiles let each thread load 16 bytes at a time."""
    wide_stores: bool


def intent_of(launch: Launch, ir: str, threads: int) -> Intent:
    dots = frozenset(
        Dot(int(rows), operand, ieee=operand == "f32" and "inputPrecision" not in options)
        for options, rows, operand in _DOT.findall(ir)
    )
    tensors = tensor_arguments(launch)
    main = main_tensors(tensors)
    # A product's tiles follow either dimension; other kernels walk the last.
    vectorisable = all(_vectorisable(tensor, any_order=bool(dots)) for tensor in main)
    wide = {
        direction
        for direction, shape, bits in _ACCESS.findall(ir)
        if vectorisable and math.prod(map(int, shape.split("x")[:-1])) * int(bits) >= threads * ALIGNMENT * 8
    }
    wide -= scattered_accesses(ir)
    # Where a chip has no copy engine, Triton has already turned descriptors into pointers.
    described = any(isinstance(value, DescriptorSpec) for value in launch.arguments.values())
    if not described and not any(
        loaded and tensor in main for tensor, loaded in zip(tensors, may_load(ir), strict=True)
    ):
        wide.discard("load")  # Only minor tensors are read, and those need not be aligned.
    stores = bool(re.search(r"tt\.descriptor_(store|reduce)", ir))
    return Intent(
        dots=dots,
        half_precision=all(tensor.dtype.itemsize <= 2 for tensor in main)
        and any(tensor.dtype.is_floating_point and tensor.dtype.itemsize <= 2 for tensor in tensors),
        descriptor_loads="tt.descriptor_load" in ir or (described and not stores),
        descriptor_stores=stores,
        wide_loads="load" in wide,
        wide_stores="store" in wide,
    )


def tensor_arguments(launch: Launch) -> list[TensorSpec]:
    values = (
        value.tensor if isinstance(value, DescriptorSpec) else value for value in launch.arguments.values()
    )
    return [value for value in values if isinstance(value, TensorSpec)]


def main_tensors(tensors: list[TensorSpec]) -> list[TensorSpec]:
    largest = max((tensor.nbytes for tensor in tensors), default=0)
    return [tensor for tensor in tensors if tensor.nbytes * _MINOR > largest]


def _vectorisable(tensor: TensorSpec, any_order: bool) -> bool:
    dims = [(size, stride) for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size > 1]
    if any_order:
        dims.sort(key=lambda dim: dim[1] == 1)
    if not dims or not tensor.aligned or dims[-1][1] != 1:
        return False
    steps = (dims[-1][0], *(stride for _, stride in dims[:-1]))
    return all(step % _DIVISIBILITY == 0 for step in steps)
