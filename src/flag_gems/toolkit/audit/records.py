"""What the audit learns of one compiled kernel."""

from dataclasses import dataclass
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
