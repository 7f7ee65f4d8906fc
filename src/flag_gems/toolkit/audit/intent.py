"""What a launch is meant to use, from its arguments and from Triton's IR before any chip is chosen."""

import math
import re
from dataclasses import dataclass

from flag_gems.runtime.plan import Launch
from flag_gems.runtime.specs import ALIGNMENT, DescriptorSpec, TensorSpec

# Where the addresses in Triton's IR come from: which argument, and whether from data.

_VALUE = re.compile(r"%[\w.$-]+")
_LAST_SIZE = re.compile(r"tensor<(?:\d+x)*(\d+)x")
_POINTER = re.compile(r"(%[\w.$-]+): !tt\.ptr")
_ADDRESSING = re.compile(r"tt\.(load|store) (%[\w.$-]+)")


def may_load(ir: str) -> list[bool]:
    """For each pointer that the kernel takes. One that enters a loop, a branch or a call counts."""
    signature, *body = ir[ir.index("tt.func public") :].splitlines()
    return [_reaches_a_load({pointer}, body) for pointer in _POINTER.findall(signature)]


def _reaches_a_load(pointers: set[str], body: list[str]) -> bool:
    for line in body:
        if not pointers.isdisjoint(values := _VALUE.findall(line)):
            if re.search(r"tt\.(load|call|ptr_to_int|make_tensor)|scf\.", line):
                return True
            if line.lstrip().startswith("%"):
                pointers.add(values[0])
    return False


def scattered_accesses(ir: str) -> set[str]:
    """Which of "load" and "store" has a gather or a scatter. An index for each row is none."""
    lines = [line.partition(" loc(")[0] if "= scf." not in line else line for line in ir.splitlines()]
    from_data: set[str] = set()
    for _ in range(2):  # A loop's second step sees what its first yields.
        _spread(lines, from_data)
    accesses = filter(None, map(_ADDRESSING.search, lines))
    return {access[1] for access in accesses if access[2] in from_data}


def _spread(lines: list[str], from_data: set[str]) -> None:
    carried: dict[int, list[str]] = {}
    """By depth: the results of the open loop or branch, and the values that it passes round."""
    for line in lines:
        depth, text = len(line) - len(line.lstrip()), line.strip()
        left, _, right = text.partition(" = ") if text.startswith("%") else ("", "", text)
        results, operands = _VALUE.findall(left), _VALUE.findall(right)
        depends = not from_data.isdisjoint(operands)
        if right.startswith(("scf.for", "scf.if", "scf.while")):
            carried[depth] = results = [*results, *re.findall(r"(%[\w.$-]+) = %", right.partition("(")[2])]
        elif right.startswith("scf.yield"):
            results = carried.get(depth - 2, [])
        elif not right.endswith("{") and _LAST_SIZE.findall(right)[-1:] in ([], ["1"]):
            continue
        if depends or right.startswith("tt.load"):
            from_data.update(results)


_DOT = re.compile(
    r"(?:tt\.dot|ttng\.warp_group_dot) (.*?) : (?:tensor|!ttg\.memdesc)<(?:\d+x)?(\d+)x\d+x(\w+)[>,].*?\* "
)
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
    # A matmul's tiles follow either dimension; other kernels walk the last.
    vectorisable = all(_vectorisable(tensor, any_order=bool(dots)) for tensor in main)
    wide = {
        direction
        for direction, shape, bits in _ACCESS.findall(ir)
        if vectorisable and math.prod(map(int, shape.split("x")[:-1])) * int(bits) >= threads * ALIGNMENT * 8
    }
    wide -= scattered_accesses(ir)
    # Where a chip has no TMA, Triton has already turned descriptors into pointers.
    described = any(isinstance(value, DescriptorSpec) for value in launch.arguments.values())
    if not described and not any(
        loaded and tensor in main for tensor, loaded in zip(tensors, may_load(ir), strict=True)
    ):
        wide.discard("load")  # Only minor tensors are read, and those need not be aligned.
    stores = bool(re.search(r"tt\.descriptor_(store|reduce)|async_tma_(copy_local_to_global|reduce)", ir))
    return Intent(
        dots=dots,
        half_precision=all(tensor.dtype.itemsize <= 2 for tensor in main)
        and any(tensor.dtype.is_floating_point and tensor.dtype.itemsize <= 2 for tensor in tensors),
        descriptor_loads=bool(re.search(r"tt\.descriptor_load|tma_copy_global", ir))
        or (described and not stores),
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
