"""Holds a kernel's machine code against the chip's limits and against what the launch is meant to use."""

from collections.abc import Callable, Iterator, Mapping

from flag_gems.backends import Target
from flag_gems.runtime.plan import Launch
from flag_gems.toolkit.audit.intent import Dot, Intent
from flag_gems.toolkit.audit.records import Finding, MachineCode

WIDE_BITS = 128
_MOST_THREADS = 1024


def check_grid(launch: Launch, target: Target) -> Iterator[Finding]:
    if launch.programs > target.max_programs:
        yield Finding("fit", f"a grid of {launch.programs} programs; the chip takes {target.max_programs}")


def check_resources(code: MachineCode, threads: int, target: Target) -> Iterator[Finding]:
    if code.shared_bytes > target.shared_memory:
        yield Finding(
            "fit", f"{code.shared_bytes} bytes of shared memory; the chip has {target.shared_memory}"
        )
    elif threads > _MOST_THREADS:
        yield Finding("fit", f"{threads} threads in a program; the chip takes {_MOST_THREADS}")
    elif not code.resident_programs:
        needs = f"{threads} threads of {code.registers} registers"
        if code.tensor_memory_columns:
            needs += f" with {code.tensor_memory_columns} columns of tensor memory"
        yield Finding("fit", f"a multiprocessor cannot hold {needs}")
    if code.hot_spills:
        yield Finding(
            "spill", f"{code.hot_spills} stack accesses in a hot loop ({code.stack_bytes} bytes a thread)"
        )


def check_matrix_units(
    code: MachineCode, intent: Intent, mnemonics: Callable[[Dot], tuple[str, ...]]
) -> Iterator[Finding]:
    found = ", ".join(code.matrix) or "none"
    for dot in sorted(intent.dots, key=repr):
        wanted = mnemonics(dot)
        if dot.ieee and intent.half_precision:
            yield Finding("matrix", "16-bit tensors are multiplied as IEEE fp32")
        elif wanted and not code.matrix.keys() & wanted:
            yield Finding(
                "matrix", f"a {dot.operand} product of {dot.rows} rows needs {wanted[0]}; found {found}"
            )
    if code.serialised:
        yield Finding("serialised", f"ptxas waits after every {found}, so none overlaps another")


def check_memory_access(code: MachineCode, intent: Intent) -> Iterator[Finding]:
    if intent.descriptor_loads and not code.tma_loads:
        yield Finding("tma", "it takes a descriptor, but has no TMA load")
    if intent.descriptor_stores and not code.tma_stores:
        yield Finding("tma", "it stores through a descriptor, but has no TMA store")
    if intent.dots:
        # Only operands must be wide: results, biases and statistics follow the accumulator's layout.
        if intent.wide_loads and not intent.descriptor_loads and max(code.loads, default=0) < WIDE_BITS:
            yield Finding("width", f"its operands are aligned, but no load is {WIDE_BITS} bits wide")
        return
    for name, meant, widths in (
        ("load", intent.wide_loads, code.loads),
        ("store", intent.wide_stores, code.stores),
    ):
        if meant and (share := _wide_share(widths)) <= 0.5:
            yield Finding(
                "width", f"its tensors are aligned, but {WIDE_BITS}-bit {name}s move {share:.0%} of the bytes"
            )


def _wide_share(widths: Mapping[int, int]) -> float:
    moved = sum(bits * count for bits, count in widths.items())
    return sum(bits * count for bits, count in widths.items() if bits >= WIDE_BITS) / max(moved, 1)
