"""Which of the calls that we can compute are better left to PyTorch: the policies, their limits and rules."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flag_gems.backends import Backend, Target
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.plan import Decline, Plan
from flag_gems.runtime.planning import backward_of, case_of, make_plan
from flag_gems.runtime.registry import Op
from flag_gems.runtime.tuning import Evidence

# Round figures for one multiprocessor of a recent GPU and for one Python launch. They only have to
# tell calls that the host bounds from calls that the device bounds.
_FLOPS_PER_PROCESSOR = 4e12
_BYTES_PER_PROCESSOR = 2e10
_HOST_SECONDS_PER_STEP = 20e-6
_DIFFERENTIATED_STEPS = 2
"""Our autograd function costs the host as much again. On an H100, RMSNorm and its gradient over 4,096 x 4,096
ran at 0.75 of PyTorch's speed, and over twice that at 1.15 to 1.26."""

WIDE_MARGIN = 1.25
"""A shipped speedup this large also holds for neighbouring sizes, like chips, and later torch and Triton."""

MOST_UNUSED_PLANS = 64
"""Once the shipped table has given us none of this many calls of an op, its calls are not planned."""

IDLE_CALLS_BEFORE_REMOVAL = 16
"""After `use_gems`, passing on this many costs about what removing a kernel and registering it again does."""

STEPS_BEFORE_UNREGISTERING, SMALL_LAYERS_BEFORE_UNREGISTERING = 2, 64
"""An op that keeps falling back stays this long, so that the tuner and the report know the script's calls."""

# When fusing pays.

LEAST_LAYER_ELEMENTS = 2**18
"""Of a layer's input. Below this the host bounds it, and would not win back the seconds of capturing."""

LEAST_PROJECTION_MULTIPLY_ADDS = 2**35
"""Smaller matmuls would not hide what an autograd function in Python costs the host."""

MOST_ROWS_FOR_4BIT_KERNELS = 1536
"""With more, bitsandbytes dequantises a weight and then multiplies it, so we may do the same."""

# Where FP8 saves more in the matmuls than quantising and transposing cost. They are estimates from an H100's
# rates: 723 TFLOP/s in bf16, about 1,300 in FP8, and 2.97 TB/s.
LEAST_FP8_TOKENS = 1024
"""For each expert too. They pay for the passes over the weight."""
LEAST_FP8_WIDTH = 512
"""Of inputs * outputs / (inputs + outputs), which pays for the passes over the tokens."""
LEAST_FP8_MULTIPLY_ADDS = 2**33
"""They pay for the launches."""

LEAST_LOGITS = 2**22
"""With fewer, the output layer and its loss are not fused."""

LEAST_TOKENS_PER_COLUMN = 2
"""Of a sharded output layer. With fewer, sending its weight and gradient costs more than the logits do."""

MOST_LOGIT_READS_IN_A_ROW = 3
"""A script that reads the logits at every step would pay for their matmul twice."""

LEAST_SHARE_SKIPPED = 1 / 16
"""Of a padded batch's rows. Fewer would not repay gathering the others."""

LEAST_SKIPPED_WORK = 2**31
"""Rows skipped, times the hidden size squared. A layer's matmuls then save what packing costs the host."""

MOST_COPIED_BYTES, MOST_COPIED_SHARE = 2**28, 1 / 16
"""Trained weights within either limit are copied at each step, in case a masked position is read later."""

MOST_ADAM_STEP_COUNTS = 4
"""Parameters that have taken different numbers of steps need plans and launches of their own."""

CALLS_BEFORE_REHOOKING = 4096
"""A cache grows as a model decodes, until its attention may be ours. So layers are hooked again at times."""

# Round figures from host times on the stand-in for CUDA. A backward pass makes PyTorch's calls dearer too.
HOST_SECONDS_PER_CALL = 10e-6
CALLS_PER_LAYER, CALLS_PER_SITE = {True: 3, False: 10}, {True: 6, False: 12}
"""What a fused layer and each of its fused ops cost the host, in PyTorch's calls: with gradients, and not."""

# When replay pays.

LEAST_REPLAYED_HOST_SECONDS = 200e-6
"""Of an eager call. A replay costs the host about this much."""

HOST_BOUND_SLACK = 1.12
"""The host bounds a call if the device takes at most this much longer: its last kernels always end later."""

LEAST_FREE_MEMORY_SHARE = 0.3
"""With less of the device's memory free, no graph is recorded."""

FIRST_RECORDINGS, FIRST_RECOMPUTATIONS, REPLAYS_PER_RECORDING = 12, 3, 8
"""Of one layer. A recording costs about four eager calls, so the replays so far must pay for later ones."""

SECONDS_BEFORE_SMALL_LAYERS, SECONDS_TO_JUDGE_SMALL_LAYERS = 3, 10
"""How long a script trains before layers too small to fuse are captured, and how often that is reviewed."""

STEPS_TO_RECORD, STEPS_SAVED_BY_A_REPLAY, STEPS_RISKED_PER_EAGER_STEP = 4, 0.6, 0.05
"""In eager steps of decoding."""

SECONDS_SAVED_BEFORE_FUSING = 4
"""By replay in decoding. Capturing the layers takes about this long."""

LARGEST_KEPT_CACHE_SHARE = 1 / 32
"""Of the device's memory. A larger static cache is freed when its generation ends."""

# Reasons, as `report()` shows them.

TOO_SMALL = "too small to hide the launch"
NOT_MEASURED = "not measured"
NOT_AHEAD = "measured no faster than PyTorch's kernel"
RANDOM = "a seed must give PyTorch's numbers"


@dataclass(frozen=True)
class Policy:
    """The default is `policy="triton"`: we take every call that we can compute."""

    auto: bool = False
    """Whether `policy="auto"` holds. Random draws are then PyTorch's, and decoding is not fused."""
    weighs_speed: bool = False
    """Whether it also leaves us only the calls that should be faster. Not so in the interpreter."""


_AUTO_INTERPRETED, _AUTO_ON_DEVICE = Policy(auto=True), Policy(auto=True, weighs_speed=True)


def default(backend: Backend) -> Policy:
    """`policy="auto"` on this backend. It also holds for `patch(model)` while nothing is enabled."""
    return _AUTO_INTERPRETED if backend.interpreted else _AUTO_ON_DEVICE


def requested(name: str | None, strict: bool, names_ops: bool, backend: Backend) -> Policy:
    """From an enabling call's `policy=` and `strict=`. Ops that it names run on Triton at every size."""
    source = "policy" if name else "FLAGGEMS_POLICY"
    name = name or os.environ.get("FLAGGEMS_POLICY") or ("triton" if strict else "auto")
    if name not in ("auto", "triton"):
        raise ValueError(f"{source} is {name!r}; it must be 'auto' or 'triton'")
    return default(backend) if name == "auto" and not names_ops else Policy()


def registers_light_ops(policy: Policy, cpp: bool, backend: Backend) -> bool:
    """Those that cost less than a call through Python."""
    return cpp or backend.light_ops or not policy.weighs_speed


def needs_evidence(policy: Policy, backend: Backend) -> bool:
    """Whether a kernel of ours replaces one of PyTorch's only once it is measured faster."""
    return policy.weighs_speed and backend.needs_evidence


def is_ahead(ours: float, native: float) -> bool:
    """Given two times. Within 2% is a tie, which goes to PyTorch."""
    return ours < native * 0.98


def device_seconds(flops: int, moved_bytes: int, target: Target) -> float:
    """An estimate, from round figures."""
    return max(flops / _FLOPS_PER_PROCESSOR, moved_bytes / _BYTES_PER_PROCESSOR) / target.processors


def is_plainly_too_small(op: Op, argument_bytes: int, target: Target) -> bool:
    reading = device_seconds(0, argument_bytes, target)
    # The margin is for results and arithmetic. A light op that it misjudges would only have tied.
    return reading * (16 if op.heavy else 1) < _HOST_SECONDS_PER_STEP


def is_too_small(plan: Plan, target: Target, least_launches: int = 1) -> bool:
    launches = max(len(plan.steps), least_launches)
    return device_seconds(plan.flops, plan.least_bytes, target) < _HOST_SECONDS_PER_STEP * launches


def rests_on_shipped_table(op: Op, target: Target, evidence: Evidence) -> bool:
    """Whether nothing else could give us a call of this op: no rule, no pack and no table of the user's."""
    if not target.needs_evidence or op.may_do_less or evidence.user_covers(target, op.name):
        return False
    return not any(provider.from_pack for provider in op.providers)


def reason_for_native(
    op: Op,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    plan: Plan,
    conditions: Conditions,
    differentiated: bool,
) -> str | None:
    """A `differentiated` call takes its backward pass to the same side, so the two are weighed together."""
    target = conditions.target
    if is_too_small(plan, target):
        return TOO_SMALL
    times = _measured_times(op, plan, conditions)
    if times and differentiated and not plan.does_less and is_too_small(plan, target, _DIFFERENTIATED_STEPS):
        return TOO_SMALL
    if times and differentiated and (backward := backward_of(op, case_of(op, args, kwargs), plan)):
        (backward_op, case), more = backward, None
        with contextlib.suppress(Decline):
            more = _measured_times(backward_op, make_plan(backward_op, case.args, {}, conditions), conditions)
        times = more and times.plus(more)
    if times and times.is_exact:
        return None if is_ahead(times.ours, times.native) else NOT_AHEAD
    if times and times.native >= WIDE_MARGIN * times.ours:
        return None
    if target.needs_evidence and not plan.from_pack:
        return None if plan.does_less else NOT_MEASURED
    return plan.why_slower


class _Times(NamedTuple):
    ours: float
    native: float
    is_exact: bool
    """Whether they are of this shape class, chip and stack."""

    def plus(self, other: "_Times") -> "_Times":
        return _Times(self.ours + other.ours, self.native + other.native, self.is_exact and other.is_exact)


def _measured_times(op: Op, plan: Plan, conditions: Conditions) -> _Times | None:
    """PyTorch's time has its share of the plans that cuDNN makes for each new length."""
    target, evidence = conditions.target, conditions.evidence
    if entry := evidence.verdict(target, op.name, plan):
        new_lengths = evidence.new_lengths.get((op.name, plan.shape_class), 0)
        native = entry.native_microseconds + entry.native_planning_microseconds * new_lengths
        return _Times(entry.microseconds, native, is_exact=True)
    if entry := evidence.estimate(target, op.name, plan):
        return _Times(entry.microseconds, entry.native_microseconds, is_exact=False)
    return None
