"""Writes the kernel that hands each program to one tensor of a list. For two tensors it is:

def each_scale(first_program, start0, x0, size0, start1, x1, size1, factor, BLOCK: tl.constexpr):
    program = first_program + tl.program_id(0)
    if program < start1:
        start, x, size = start0, x0.to(tl.int64), size0
    else:
        start, x, size = start1, x1.to(tl.int64), size1
    x = tl.multiple_of(x.to(x0.dtype), 16)
    body(program - start, x, size, factor, BLOCK)

The branches are a binary search that only picks arguments, so the body is compiled once.
"""

import functools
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
    lines = ["program = first_program + tl.program_id(0)", *_search(signature, range(arity))]
    for name in signature.passed(Passed.POINTER):
        pointer = f"{name}.to({name}0.dtype)"
        lines += [
            f"{name} = " + (f"tl.multiple_of({pointer}, {ALIGNMENT})" if signature.aligned else pointer)
        ]
    arguments = ["None" if how is Passed.ABSENT else name for name, how in signature.parameters]
    lines += [f"body(program - start, {', '.join(arguments)})"]
    header = f"def each_{signature.name}({', '.join(variables + constants)}):"
    return kernel_from_source("\n".join([header, *_indented(lines), ""]), variables, body=body)


def _search(signature: Signature, places: range) -> list[str]:
    if len(places) == 1:
        picked = (_PICKED[how].format(f"{name}{places[0]}") for name, how in signature.own.items())
        return [f"{', '.join(signature.own)} = {', '.join(picked)}"]
    early, late = places[: len(places) // 2], places[len(places) // 2 :]
    return [
        f"if program < start{late[0]}:",
        *_indented(_search(signature, early)),
        "else:",
        *_indented(_search(signature, late)),
    ]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
