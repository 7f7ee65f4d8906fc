"""The audit's result as plain data: what `--json` prints, and what the table is made from."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import triton

from flag_gems.backends import Target
from flag_gems.toolkit.audit.calls import Call
from flag_gems.toolkit.audit.records import Inspection
from flag_gems.toolkit.audit.survey import Kernel

FORMAT = 1


def build_report(
    target: Target, calls: Sequence[Call], kernels: Sequence[Kernel], inspections: Sequence[Inspection]
) -> dict[str, Any]:
    declined = [{**_named(call), "reason": call.decline} for call in calls if call.plan is None]
    return {
        "format": FORMAT,
        "ok": not declined and not any(inspection.findings for inspection in inspections),
        "target": target.name,
        "shared_limit": target.shared_memory,
        "triton": triton.__version__,
        "declined": declined,
        "kernels": [_kernel(*pair) for pair in zip(kernels, inspections, strict=True)],
    }


def _kernel(kernel: Kernel, inspection: Inspection) -> dict[str, Any]:
    launch = kernel.launch
    # Kernels spell their compile-time parameters in capitals.
    constants = {name: value for name, value in launch.arguments.items() if name.isupper()}
    return {
        "name": kernel.name,
        "constants": {
            name: x if isinstance(x, int | float | None) else str(x) for name, x in constants.items()
        },
        "warps": launch.options["num_warps"],
        "stages": launch.options["num_stages"],
        "calls": [
            {**_named(call), "moved_bytes": call.moved_bytes, "least_bytes": call.plan.least_bytes}
            for call in kernel.calls
            if call.plan
        ],
        "code": inspection.code and asdict(inspection.code),
        "findings": [asdict(finding) for finding in inspection.findings],
    }


def _named(call: Call) -> dict[str, str]:
    return {"op": call.op, "dtype": call.dtype, "case": call.label}
