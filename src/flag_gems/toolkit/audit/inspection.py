"""Compiles one launch for a target and judges it."""

from collections.abc import Callable, Iterator, Mapping

from flag_gems.backends import Target
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.triton_adapter.compiler import compile_offline
from flag_gems.toolkit.audit import amd, nvidia
from flag_gems.toolkit.audit.ascend import ascend_findings
from flag_gems.toolkit.audit.intent import Dot, Intent, intent_of
from flag_gems.toolkit.audit.machine_code import Finding, Inspection, MachineCode

_READERS = {"cuda": nvidia, "hip": amd}
ASCEND = "npu"
COMPILERS = (*_READERS, ASCEND)
"""The values of `Target.compiler` that can be audited."""


def launch_findings(launch: Launch, target: Target) -> list[Finding]:
    """Reasons not to run this launch; none where the target's code cannot be read without its device.

    It compiles, into Triton's cache. No other thread may be launching kernels meanwhile.
    """
    return list(inspect_launch(launch, target).findings) if target.compiler in _READERS else []


def inspect_launch(launch: Launch, target: Target) -> Inspection:
    findings = list(check_grid(launch, target))
    try:
        if target.compiler == ASCEND:
            return Inspection(None, (*findings, *ascend_findings(launch, target)))
        compiled = compile_offline(launch, target)
    except Exception as error:  # Each stage of each compiler raises a type of its own.
        return Inspection(None, (*findings, Finding("compile", _cause(error))))
    reader = _READERS[str(target.compiler)]
    code = reader.read(compiled, target)
    threads = compiled.metadata.num_warps * target.warp_size
    # Gluon starts one level lower.
    intent = intent_of(launch, compiled.asm.get("ttir") or compiled.asm["ttgir"], threads)
    findings += check_resources(code, threads, target)
    findings += check_matrix_units(code, intent, lambda dot: reader.matrix_mnemonics(dot, target))
    findings += check_memory_access(code, intent)
    return Inspection(code, tuple(findings))


def _cause(error: BaseException) -> str:
    """Triton wraps an error once for each function that it was inlining, and quotes the source first."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    first = next((index for index, line in enumerate(lines) if "error:" in line), None)
    telling = lines[-2:] if first is None else lines[first : first + 3]
    return f"{type(error).__name__}: {' | '.join(telling)}"[:600]


# Holds a kernel's machine code against the chip's limits and against what the launch is meant to use.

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
                "matrix", f"a {dot.operand} matmul of {dot.rows} rows needs {wanted[0]}; found {found}"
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
