"""Reads the machine code of AMD's CDNA chips."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from flag_gems.backends import Target
from flag_gems.toolkit.audit.intent import Dot
from flag_gems.toolkit.audit.machine_code import Instruction, MachineCode, hot_instructions

_LINE = re.compile(r"^(\.LBB\w+):|^\t([a-z]\w+)[ \t]*([^;\n]*)", re.MULTILINE)
_ACCESS = re.compile(r"(?:buffer|global|flat)_(load|store)_(?:lds_)?[us]?(byte|short|dword)(?:x(\d))?")
_BITS = {"byte": 8, "short": 16, "dword": 32}
_MATRIX = "v_mfma"
# There is no divider: a division scales the divisor's reciprocal by just under 2^32 or 2^64.
_RECIPROCAL_SCALE = re.compile("0x4f7ffffe|0x5f7ffffc")
_SIMDS, _WAVES_PER_SIMD = 4, 8


def matrix_mnemonics(dot: Dot, target: Target) -> tuple[str, ...]:
    """CDNA's matrix cores take every dtype, IEEE fp32 included."""
    return (_MATRIX,)


def read(compiled: Any, target: Target) -> MachineCode:
    text, metadata = compiled.asm["amdgcn"], compiled.metadata
    registers, stack, waves = (
        int(re.findall(rf"{name}:\s+(\d+)", text)[0])
        for name in (r"\.vgpr_count", r"\.private_segment_fixed_size", "; Occupancy")
    )
    # The functions that print a failed assertion come first, and are no part of the kernel's work.
    listing = list(parse(text[text.index(f"\n{metadata.name}:") :].partition(".Lfunc_end")[0]))
    hot = hot_instructions(listing, _multiplies, _moves)
    resident = min(waves * _SIMDS // metadata.num_warps, target.shared_memory // max(metadata.shared, 1))
    matmuls = sum(map(_multiplies, listing))
    return MachineCode(
        registers=registers,
        stack_bytes=stack,
        hot_spills=sum(instruction.opcode.startswith("scratch_") for instruction in hot),
        hot_divisions=sum(bool(_RECIPROCAL_SCALE.search(instruction.operands)) for instruction in hot),
        shared_bytes=metadata.shared,
        tensor_memory_columns=0,
        resident_programs=resident,
        occupancy=resident * metadata.num_warps / (_SIMDS * _WAVES_PER_SIMD),
        matrix={_MATRIX: matmuls} if matmuls else {},
        serialised=False,
        tma_loads=0,
        tma_stores=0,
        loads=_widths(listing, "load"),
        stores=_widths(listing, "store"),
    )


def parse(text: str) -> Iterator[Instruction]:
    labels: list[str] = []
    for label, opcode, operands in _LINE.findall(text):
        if label:
            labels.append(label)
            continue
        # A branch too far for `s_branch` adds the distance to its label to the program counter.
        jumps = opcode.startswith(("s_branch", "s_cbranch")) or "post_getpc" in operands
        jump = re.findall(r"\.LBB\w+", operands)[0] if jumps else None
        leaves = opcode in ("s_branch", "s_endpgm", "s_setpc_b64")
        yield Instruction(opcode, operands, tuple(labels), jump, falls_through=not leaves)
        labels.clear()


def _multiplies(instruction: Instruction) -> bool:
    return instruction.opcode.startswith(_MATRIX)


def _moves(instruction: Instruction) -> bool:
    return bool(_ACCESS.match(instruction.opcode))


def _widths(listing: list[Instruction], direction: str) -> dict[int, int]:
    accesses = filter(None, (_ACCESS.match(instruction.opcode) for instruction in listing))
    sizes = (_BITS[access[2]] * int(access[3] or 1) for access in accesses if access[1] == direction)
    return dict(sorted(Counter(sizes).items(), reverse=True))
