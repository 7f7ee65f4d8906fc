"""Reads NVIDIA machine code (SASS)."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import triton

from flag_gems.backends import Target
from flag_gems.toolkit.audit.intent import Dot
from flag_gems.toolkit.audit.machine_code import Instruction, MachineCode, hot_instructions

_LINE = re.compile(r"^(\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*([^;]*);", re.MULTILINE)
_MATRIX = re.compile(r"(?:UTC[A-Z]|[A-Z]G?)MMA")
_WARPGROUP = ("HGMMA", "QGMMA", "IGMMA")
_TENSOR_MEMORY = ("UTCHMMA", "UTCQMMA", "UTCIMMA", "UTCOMMA")
_WARP = ("HMMA", "QMMA", "IMMA", "DMMA")
_LOADS, _STORES = ("LDG", "LDGSTS"), ("STG",)

_REGISTERS, _REGISTER_STEP, _SCHEDULERS = 65536, 8, 4
_TENSOR_MEMORY_COLUMNS = 512
# The threads and programs that a multiprocessor holds, where CUDA's limits are not 2048 and 32.
_RESIDENT = {75: (1024, 16), 86: (1536, 16), 89: (1536, 24), 120: (1536, 24)}


def matrix_mnemonics(dot: Dot, target: Target) -> tuple[str, ...]:
    """The instructions of which this matmul should use one; none for IEEE fp32."""
    arch = int(target.arch or 0)
    if dot.ieee or arch < 80:  # Triton uses no matrix instruction before Ampere.
        return ()
    if dot.rows >= 64 and dot.operand != "f64" and arch // 10 in (9, 10, 11):
        return _WARPGROUP if arch // 10 == 9 else _TENSOR_MEMORY
    return _WARP


def read(compiled: Any, target: Target) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = _output(triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name)
        listing = list(parse(_output(triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", cubin.name)))
    registers, stack = (int(re.findall(rf"\b{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    # For a huge angle, libdevice's sin and its kin read a table into an array on the stack. That is no spill.
    if arrays := sum(map(int, re.findall(r"__local_depot\w*\[(\d+)\]", compiled.asm["ptx"]))):
        theirs = ("LDL", "STL") if stack <= -(-arrays // 16) * 16 else ()
        listing = [
            replace(x, opcode="NOP") if _mnemonic(x) in theirs or x.opcode.endswith(".CONSTANT") else x
            for x in listing
        ]
    mnemonics = Counter(map(_mnemonic, listing))
    hot = hot_instructions(listing, _multiplies, _moves)
    metadata = compiled.metadata
    columns = getattr(metadata, "tmem_size", None) or 0
    most_threads, most_programs = _RESIDENT.get(int(target.arch or 0), (2048, 32))
    threads = metadata.num_warps * target.warp_size
    warp_registers = -(-registers // _REGISTER_STEP) * _REGISTER_STEP * target.warp_size
    reserved = 1024 if int(target.arch or 0) >= 80 else 0  # The driver's share of each program's memory.
    resident = min(
        most_programs,
        most_threads // threads,
        _REGISTERS // _SCHEDULERS // warp_registers * _SCHEDULERS // metadata.num_warps,
        (target.shared_memory + reserved) // max(metadata.shared + reserved, 1),
        _TENSOR_MEMORY_COLUMNS // max(columns, 1),
    )
    return MachineCode(
        registers=registers,
        stack_bytes=stack,
        hot_spills=sum(_mnemonic(instruction) in ("LDL", "STL") for instruction in hot),
        # There is no divider: a division starts by converting the divisor, rounded up, to a float.
        hot_divisions=sum(bool(re.match(r"U?I2F\b.*\.RP\b", instruction.opcode)) for instruction in hot),
        shared_bytes=metadata.shared,
        tensor_memory_columns=columns,
        resident_programs=resident,
        occupancy=resident * threads / most_threads,
        matrix={name: count for name, count in mnemonics.items() if _MATRIX.fullmatch(name)},
        serialised=_serialised(listing, compiled.asm["ptx"]),
        tma_loads=mnemonics["UTMALDG"],
        tma_stores=mnemonics["UTMASTG"] + mnemonics["UTMAREDG"],
        loads=_widths(listing, _LOADS),
        stores=_widths(listing, _STORES),
    )


def parse(text: str) -> Iterator[Instruction]:
    labels: list[str] = []
    for label, predicate, opcode, operands in _LINE.findall(text):
        if label:
            labels.append(label)
            continue
        mnemonic = opcode.split(".")[0]
        # Before Hopper, a long loop is left by a call to a label, which never returns.
        destination = re.search(r"\.L\w+", operands) if mnemonic in ("BRA", "CALL") else None
        jump = destination[0] if destination else None
        conditional = bool(predicate) or "," in operands
        leaves = mnemonic == "RET" or (mnemonic in ("BRA", "EXIT") and not conditional)
        yield Instruction(opcode, operands, tuple(labels), jump, falls_through=not leaves)
        labels.clear()


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _mnemonic(instruction: Instruction) -> str:
    return instruction.opcode.split(".")[0]


def _multiplies(instruction: Instruction) -> bool:
    return bool(_MATRIX.fullmatch(_mnemonic(instruction)))


def _moves(instruction: Instruction) -> bool:
    return _mnemonic(instruction) in (*_LOADS, *_STORES, "UTMALDG")


def _widths(listing: list[Instruction], mnemonics: tuple[str, ...]) -> dict[int, int]:
    opcodes = (instruction.opcode for instruction in listing if _mnemonic(instruction) in mnemonics)
    sizes = (re.search(r"\.[US]?(8|16|64|128|256)(?:\.|$)", opcode) for opcode in opcodes)
    return dict(sorted(Counter(int(size[1]) if size else 32 for size in sizes).items(), reverse=True))


def _serialised(listing: list[Instruction], ptx: str) -> bool:
    """Only the last instruction of a group signals `gsb0`, unless ptxas has made each a group of its own."""
    issued = [instruction for instruction in listing if _mnemonic(instruction) in _WARPGROUP]
    grouped = ptx.count("wgmma.mma_async") > ptx.count("wgmma.commit_group")
    return grouped and all("gsb0" in instruction.operands for instruction in issued)
