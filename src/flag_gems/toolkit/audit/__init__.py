"""Compiles what plans launch for a chip that need not be there, and judges the machine code."""

from flag_gems.toolkit.audit.inspection import inspect_launch, launch_findings
from flag_gems.toolkit.audit.machine_code import Finding, Inspection, MachineCode

__all__ = ["Finding", "Inspection", "MachineCode", "inspect_launch", "launch_findings"]
