"""Compiles one launch for a target and judges it."""

from flag_gems.backends import Target
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.triton_adapter.compiler import compile_offline
from flag_gems.toolkit.audit import amd, checks, nvidia
from flag_gems.toolkit.audit.ascend import ascend_findings
from flag_gems.toolkit.audit.intent import intent_of
from flag_gems.toolkit.audit.records import Finding, Inspection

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
    findings = list(checks.check_grid(launch, target))
    try:
        if target.compiler == ASCEND:
            return Inspection(None, (*findings, *ascend_findings(launch, target)))
        compiled = compile_offline(launch, target)
    except Exception as error:  # Each stage of each compiler raises a type of its own.
        return Inspection(None, (*findings, Finding("compile", _cause(error))))
    reader = _READERS[str(target.compiler)]
    code = reader.read(compiled, target)
    threads = compiled.metadata.num_warps * target.warp_size
    intent = intent_of(launch, compiled.asm["ttir"], threads)
    findings += checks.check_resources(code, threads, target)
    findings += checks.check_matrix_units(code, intent, lambda dot: reader.matrix_mnemonics(dot, target))
    findings += checks.check_memory_access(code, intent)
    return Inspection(code, tuple(findings))


def _cause(error: BaseException) -> str:
    """Triton wraps an error once for each function that it was inlining, and quotes the source first."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    first = next((index for index, line in enumerate(lines) if "error:" in line), None)
    telling = lines[-2:] if first is None else lines[first : first + 3]
    return f"{type(error).__name__}: {' | '.join(telling)}"[:600]
