"""`policy="auto"`: which of the calls that we can compute are better left to PyTorch."""

from flag_gems.backends import Target
from flag_gems.runtime.plan import Plan

# Round figures for one multiprocessor of a recent GPU and for one Python launch. They only have to
# tell calls that the host bounds from calls that the device bounds.
_FLOPS_PER_PROCESSOR = 4e12
_BYTES_PER_PROCESSOR = 2e10
_HOST_SECONDS_PER_STEP = 20e-6


def reason_for_native(plan: Plan, target: Target) -> str | None:
    seconds = max(plan.flops / _FLOPS_PER_PROCESSOR, plan.least_bytes / _BYTES_PER_PROCESSOR)
    if seconds / target.processors < _HOST_SECONDS_PER_STEP * max(len(plan.steps), 1):
        return "too small to hide the launch"
    return plan.weakness
