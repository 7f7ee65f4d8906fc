"""Writes the kernel that hands each program to one tensor of a list. For two tensors it is:

def each_scale(first_program, start0, x0, size0, start1, x1, size1, factor, BLOCK: tl.constexpr):
    program = first_program + tl.program_id(0)
    start = start0
    x = x0.to(tl.int64)
    size = size0
    reached = program >= start1
    start = tl.where(reached, start1, start)
    x = tl.where(reached, x1.to(tl.int64), x)
    size = tl.where(reached, size1, size)
    x = tl.multiple_of(x.to(x0.dtype), 16)
    body(program - start, x, size, factor, BLOCK)

The body is compiled once. A binary search would be shorter than the chain, but given branches ptxas loads
every argument into a register first, and spills.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from flag_gems.runtime.specs import ALIGNMENT
from flag_gems.runtime.triton_adapter.generated import kernel_from_source


class Passed(Enum):
    """How one of the body's parameters gets its value."""

    ABSENT = "None"
    CONSTANT = "a constexpr"
    SHARED = "one argument for all tensors"
    POINTER = "a pointer for each tensor"
    INTEGER = "a 64-bit integer for each tensor"
    NUMBER = "an fp32 number or a 32-bit count for each tensor"


_PICKED = {Passed.POINTER: "{}.to(tl.int64)", Passed.INTEGER: "tl.cast({}, tl.int64)", Passed.NUMBER: "{}"}


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[tuple[str, Passed], ...]
    """The body's, after the first, which is the program's number within its tensor."""
    aligned: bool

    @property
    def own(self) -> dict[str, Passed]:
        """What each tensor brings."""
        return {"start": Passed.NUMBER} | {name: how for name, how in self.parameters if how in _PICKED}

    def passed(self, wanted: Passed) -> list[str]:
        return [name for name, how in self.parameters if how is wanted]


@functools.cache
def list_kernel(body: Any, signature: Signature, arity: int) -> Any:
    """Specialised on no argument, so that one compilation serves tensors of every size."""
    variables = [f"{name}{place}" for place in range(arity) for name in signature.own]
    variables = ["first_program", *variables, *signature.passed(Passed.SHARED)]
    constants = [f"{name}: tl.constexpr" for name in signature.passed(Passed.CONSTANT)]
    lines = ["program = first_program + tl.program_id(0)", *_picking(signature, arity)]
    for name in signature.passed(Passed.POINTER):
        pointer = f"{name}.to({name}0.dtype)"
        lines += [
            f"{name} = " + (f"tl.multiple_of({pointer}, {ALIGNMENT})" if signature.aligned else pointer)
        ]
    arguments = ["None" if how is Passed.ABSENT else name for name, how in signature.parameters]
    lines += [f"body(program - start, {', '.join(arguments)})"]
    header = f"def each_{signature.name}({', '.join(variables + constants)}):"
    return kernel_from_source(
        "\n".join([header, *(f"    {line}" for line in lines), ""]), variables, body=body
    )


def _picking(signature: Signature, arity: int) -> Iterator[str]:
    def picked(name: str, place: int) -> str:
        return _PICKED[signature.own[name]].format(f"{name}{place}")

    yield from (f"{name} = {picked(name, 0)}" for name in signature.own)
    for place in range(1, arity):
        yield f"reached = program >= start{place}"
        yield from (f"{name} = tl.where(reached, {picked(name, place)}, {name})" for name in signature.own)
