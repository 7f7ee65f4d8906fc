"""What the audit learns of one compiled kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Check = Literal["compile", "fit", "spill", "matrix", "serialised", "tma", "width"]


@dataclass(frozen=True)
class Finding:
    check: Check
    message: str

    def __str__(self) -> str:
        return f"{self.check}: {self.message}"


@dataclass(frozen=True)
class MachineCode:
    """Counts are of instructions in the listing, not of how often they run."""

    registers: int
    """For each thread."""
    stack_bytes: int
    """For each thread: where spilled registers go."""
    hot_spills: int
    hot_divisions: int
    """Integer divisions by a run-time value."""
    shared_bytes: int
    tensor_memory_columns: int
    resident_programs: int
    """How many programs one multiprocessor holds at once."""
    occupancy: float
    """Their threads, as a share of the most that a multiprocessor holds."""
    matrix: dict[str, int]
    """By mnemonic."""
    serialised: bool
    """Whether the assembler put a wait after every asynchronous matrix instruction."""
    tma_loads: int
    tma_stores: int
    loads: dict[int, int]
    """From global memory, by width in bits."""
    stores: dict[int, int]


@dataclass(frozen=True)
class Inspection:
    code: MachineCode | None
    """None if the kernel did not compile, or its compiler yields no machine code without the device."""
    findings: tuple[Finding, ...]


# Finds the instructions of a listing that run most often.


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: str = ""
    labels: tuple[str, ...] = ()
    jump: str | None = None
    """The label that it may branch to."""
    falls_through: bool = True


Test = Callable[[Instruction], bool]


@dataclass
class _Block:
    instructions: list[Instruction] = field(default_factory=list)
    predecessors: set[int] = field(default_factory=set)
    successors: set[int] = field(default_factory=set)


def hot_instructions(listing: Sequence[Instruction], multiplies: Test, moves: Test) -> list[Instruction]:
    """Those that every step of a hot loop runs; all, if the grid is the only loop that does work.

    Work is what `multiplies` matrices or `moves` global memory: waiting on a barrier is a loop too. A working
    loop is hot unless it leaves all its matmuls to the working loops inside it. What a branch skips is left
    out, because a persistent GEMM keeps its once-a-tile epilogue inside its main loop.
    """
    blocks = _blocks(listing)
    dominators = _dominators(blocks)
    latches: dict[int, list[int]] = {}
    for index, above in dominators.items():
        for header in blocks[index].successors & above:
            latches.setdefault(header, []).append(index)
    bodies = {header: _body(blocks, header, ends) for header, ends in latches.items()}

    def holds(body: set[int], test: Test) -> bool:
        return any(test(instruction) for index in body for instruction in blocks[index].instructions)

    working = {
        header: body for header, body in bodies.items() if holds(body, multiplies) or holds(body, moves)
    }
    # Work that no known branch reaches means that the flow was misread, and then nothing is excused.
    if not working or holds(set(range(len(blocks))) - dominators.keys(), multiplies):
        return list(listing)
    hot: set[int] = set()
    for header, body in working.items():
        own = body.difference(*(working[inner] for inner in working if inner != header and inner in body))
        if own == body or holds(own, multiplies):
            hot |= own.intersection(*(dominators[latch] for latch in latches[header]))
    return [instruction for index in sorted(hot) for instruction in blocks[index].instructions]


def _blocks(listing: Sequence[Instruction]) -> list[_Block]:
    blocks: list[_Block] = []
    starts: dict[str, int] = {}
    ended = True
    for instruction in listing:
        if ended or instruction.labels:
            starts |= dict.fromkeys(instruction.labels, len(blocks))
            blocks.append(_Block())
        blocks[-1].instructions.append(instruction)
        ended = instruction.jump is not None or not instruction.falls_through
    for index, block in enumerate(blocks):
        last = block.instructions[-1]
        if last.jump is not None:
            block.successors.add(starts[last.jump])
        if last.falls_through and index + 1 < len(blocks):
            block.successors.add(index + 1)
        for successor in block.successors:
            blocks[successor].predecessors.add(index)
    return blocks


def _dominators(blocks: Sequence[_Block]) -> dict[int, set[int]]:
    """For each block that can be reached, the blocks that lie on every path to it."""
    found = {0: {0}}
    pending = [0]
    while pending:
        index = pending.pop()
        for successor in blocks[index].successors:
            through = found[index] | {successor}
            narrowed = through & found.get(successor, through)
            if narrowed != found.get(successor):
                found[successor] = narrowed
                pending.append(successor)
    return found


def _body(blocks: Sequence[_Block], header: int, latches: Sequence[int]) -> set[int]:
    body, pending = {header}, list(latches)
    while pending:
        if (index := pending.pop()) not in body:
            body.add(index)
            pending += blocks[index].predecessors
    return body
