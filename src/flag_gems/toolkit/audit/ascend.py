"""Takes a kernel through the Ascend compiler's memory planning. Making a binary would need CANN."""

import importlib.resources
import re
import subprocess
import tempfile
from pathlib import Path

from flag_gems.backends import Target
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.triton_adapter.ascend import lower_to_linalg
from flag_gems.toolkit.audit.records import Finding

# What triton-ascend passes by default for this generation of chips.
_PASSES = (
    "auto-multi-buffer",
    "auto-bind-sub-block",
    "hfusion-compile",
    "hivm-compile",
    "triton-kernel-compile",
)
_NO_ASSEMBLER = "Cannot find hivmc"
_SECONDS = 300


def ascend_findings(launch: Launch, target: Target) -> list[Finding]:
    linalg = lower_to_linalg(launch, target)
    if "tt.elementwise_inline_asm" in linalg or re.search(r'asm_string|"[a-z0-9.]+ \$0', linalg):
        return [Finding("compile", "inline assembly is for another chip")]
    compiler = importlib.resources.files("ascendnpuir") / "bin" / "bishengir-compile"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(re.sub(r', mix_mode\s*=\s*"\w*"', "", linalg))
        done = subprocess.run(
            [
                str(compiler),
                "kernel.mlir",
                f"--target={target.arch}",
                *(f"--enable-{name}=true" for name in _PASSES),
            ],
            cwd=folder,
            env={"PATH": folder},  # So that the verdict is the same where CANN is installed.
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
        )
    return _verdict(done.returncode, done.stderr)


def _verdict(status: int, log: str) -> list[Finding]:
    """The status does not tell. It looks for its assembler at the start, and again only if all has passed."""
    if status in (0, 1) and log.count(_NO_ASSEMBLER) == 2:
        return []
    if overflow := re.search(r"(\w+) overflow, requires (\d+) bits while (\d+) bits", log):
        buffer, needed, present = overflow[1], int(overflow[2]) // 8, int(overflow[3]) // 8
        return [Finding("fit", f"{needed} bytes of the {buffer} buffer; the chip has {present}")]
    lines = [line.strip() for line in log.splitlines() if line.strip() and "hivmc" not in line]
    cause = next((line for line in lines if "Failed to run BiSheng" not in line), "no message")
    return [Finding("compile", f"bishengir-compile ended with status {status}: {cause[:400]}")]
