"""`policy="auto"`: which of the calls that we can compute are better left to PyTorch."""

from collections.abc import Sequence
from typing import Any

from flag_gems.backends import Target
from flag_gems.runtime import tuning
from flag_gems.runtime.plan import DrawSeed, Plan
from flag_gems.runtime.registry import Op

# Round figures for one multiprocessor of a recent GPU and for one Python launch. They only have to
# tell calls that the host bounds from calls that the device bounds.
_FLOPS_PER_PROCESSOR = 4e12
_BYTES_PER_PROCESSOR = 2e10
_HOST_SECONDS_PER_STEP = 20e-6
_PLANNING_SECONDS_PER_LAYER = 120e-6
"""Each token's length needs a new plan, of some 2 ms, which a small model's 16 layers share."""

TOO_SMALL = "too small to hide the launch"


def native_is_ahead(ours: float, native: float) -> bool:
    """By more than 2%, given two times."""
    return ours > native * 1.02


def device_seconds(flops: int, moved_bytes: int, target: Target) -> float:
    """An estimate, from round figures."""
    return max(flops / _FLOPS_PER_PROCESSOR, moved_bytes / _BYTES_PER_PROCESSOR) / target.processors


def is_plainly_too_small(op: Op, args: Sequence[Any], argument_bytes: int, target: Target) -> bool:
    """Known without planning, which costs a hundred small calls."""
    reading = device_seconds(0, argument_bytes, target)
    if op.is_decoding and op.is_decoding(*args):
        return reading < _PLANNING_SECONDS_PER_LAYER
    # The margin is for results and arithmetic. A light op that it misjudges would only have tied.
    return reading * (16 if op.heavy else 1) < _HOST_SECONDS_PER_STEP


def reason_for_native(op: str, plan: Plan, target: Target, differentiated: bool = False) -> str | None:
    """A `differentiated` call takes its backward pass to the same side, so the two are weighed together."""
    if device_seconds(plan.flops, plan.least_bytes, target) < _HOST_SECONDS_PER_STEP * max(
        len(plan.steps), 1
    ):
        return TOO_SMALL
    if plan.choice is None:
        return plan.weakness
    # Reentrant checkpointing runs a call without gradients and again with them. Both must drop the same.
    random = any(isinstance(step, DrawSeed) for step in plan.steps)
    passes = (op, f"{op}_backward") if differentiated or random else (op,)
    found = (next(tuning.entries(target, name, plan.choice.shape_class), None) for name in passes)
    measured = [entry for entry in found if entry]
    if not measured:
        return plan.weakness
    ours = sum(entry.microseconds for entry in measured)
    native = sum(entry.native_microseconds for entry in measured)
    return "PyTorch's kernel measured faster on this chip" if native_is_ahead(ours, native) else None
