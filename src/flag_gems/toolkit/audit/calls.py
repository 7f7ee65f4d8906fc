"""Plans the calls to audit: each op's declared cases, and those cases as less tidy programs make them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import torch

from flag_gems.backends import Target
from flag_gems.runtime.context import Conditions, Context
from flag_gems.runtime.launch_check_kernels import echo_arguments
from flag_gems.runtime.plan import ChipLacks, Decline, Plan
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.registry import Case, Op
from flag_gems.runtime.specs import ScalarSpec, TensorSpec
from flag_gems.toolkit.audit.intent import main_tensors, tensor_arguments

Variation = Callable[[Case, Conditions], tuple[Case, Conditions]]


@dataclass(frozen=True)
class Call:
    op: str
    dtype: str
    label: str
    plan: Plan | None
    decline: str | None = None

    def __str__(self) -> str:
        return f"{self.op} {self.dtype} {self.label}"

    @property
    def moved_bytes(self) -> int:
        return moved_bytes(self.plan) if self.plan else 0


def moved_bytes(plan: Plan) -> int:
    """Every tensor, once for each launch that takes it. What a kernel reads twice is not seen."""
    return sum(
        tensor.nbytes
        for launch in plan.launches
        if not launch.arguments.get("first_program")  # Pieces of one grid share its tensors.
        for tensor in {(x.slot, x.offset): x for x in tensor_arguments(launch)}.values()
    )


def _wide(case: Case, conditions: Conditions) -> tuple[Case, Conditions]:
    return case, replace(conditions, forced={"wide": True})


def _tf32(case: Case, conditions: Conditions) -> tuple[Case, Conditions]:
    return case, replace(conditions, tf32=True)


def _unaligned(case: Case, conditions: Conditions) -> tuple[Case, Conditions]:
    """Every tensor starts one element into its storage."""
    args = (replace(x, address=x.dtype.itemsize) if isinstance(x, TensorSpec) else x for x in case.args)
    return replace(case, args=tuple(args)), conditions


def _strided(case: Case, conditions: Conditions) -> tuple[Case, Conditions]:
    """The first tensor, and every main one, takes every other element of its storage."""
    tensors = [x for x in case.args if isinstance(x, TensorSpec)]
    spread = [*tensors[:1], *main_tensors(tensors)]
    args = (x.view(x.shape, [2 * step for step in x.strides]) if x in spread else x for x in case.args)
    return replace(case, args=tuple(args)), conditions


_VARIATIONS: dict[str, Variation] = {
    "64-bit indices": _wide,
    "unaligned": _unaligned,
    "strided": _strided,
    "TF32": _tf32,
}


def plan_calls(ops: Sequence[Op], dtypes: Sequence[str], target: Target, exhaustive: bool) -> Iterator[Call]:
    """Varies every case if `exhaustive`, else only the first to launch each kernel in each dtype.

    A case that needs a dtype or a function which the target lacks is left out.
    """
    for dtype in dtypes:
        varied: set[object] = set()
        for op in ops:
            seen: set[object] = set()
            for case in op.cases(getattr(torch, dtype)):
                if case.dtypes <= target.dtypes:
                    calls = list(_with_variations(op, dtype, case, Conditions(target), varied, exhaustive))
                    yield from calls
                    if "attention" in op.name:
                        yield from _in_hopper_form(op, dtype, case, target)
                    if calls and calls[0].plan:
                        yield from _in_other_kernels(op, dtype, case, target, calls[0].plan, seen)


def _in_other_kernels(
    op: Op, dtype: str, case: Case, target: Target, plan: Plan, seen: set[object]
) -> Iterator[Call]:
    """The tuner's candidates that launch a kernel which the op has not yet launched."""
    seen |= {launch.kernel.fn.__name__ for launch in plan.launches}
    for variant in plan.choice.candidates() if plan.choice else ():
        # Planning every tile would be slow, and where a variant has switches, those choose the kernel.
        kind = tuple(x for x in vars(variant).values() if isinstance(x, bool)) or variant
        if kind not in seen:
            seen.add(kind)
            conditions = Conditions(target, forced={**asdict(variant), "shape_class": plan.shape_class})
            call = _call(op, dtype, replace(case, label=f"{case.label}, a tuner's variant"), conditions)
            launches = call.plan.launches if call and call.plan else []
            if call and (new := {launch.kernel.fn.__name__ for launch in launches} - seen):
                seen |= new
                yield call


def _in_hopper_form(op: Op, dtype: str, case: Case, target: Target) -> Iterator[Call]:
    """The tuner may choose it where the heuristic does not."""
    labelled = replace(case, label=f"{case.label}, Hopper form")
    call = _call(op, dtype, labelled, Conditions(target, forced={"specialised": True}))
    if call and call.plan:
        yield call


def _with_variations(
    op: Op, dtype: str, case: Case, conditions: Conditions, varied: set[object], always: bool
) -> Iterator[Call]:
    """A variation that brings in another kernel, such as a copy, is varied in turn."""
    if (call := _call(op, dtype, case, conditions)) is None:
        return
    yield call
    if call.plan is None:
        return
    kernels = {launch.kernel.fn for launch in call.plan.launches}
    if kernels <= varied and not always:
        return
    varied |= kernels
    for name, vary in _VARIATIONS.items():
        changed = vary(replace(case, label=f"{case.label}, {name}"), conditions)
        # An op need not take every layout, and a variation may leave the plan as it was.
        if (other := _call(op, dtype, *changed)) and other.plan and other.plan.steps != call.plan.steps:
            yield from _with_variations(op, dtype, *changed, varied, always=False)


def launch_check_call(target: Target) -> Call:
    """The one kernel that belongs to no op: the runtime's test of a Triton fork's launcher."""
    ctx = Context(Conditions(target), first_buffer=2)
    out, scalar = TensorSpec((8,), (1,), torch.float32, slot=0), ScalarSpec(1, float)
    ctx.launch(echo_arguments, 2, absent=None, one=1, CONSTANT=3, out=out, number=7, scalar=scalar)
    plan = Plan((), tuple(ctx.steps), out, flops=0, least_bytes=out.nbytes, choice=None, why_slower=None)
    return Call("runtime", "float32", "launch check", plan)


def _call(op: Op, dtype: str, case: Case, conditions: Conditions) -> Call | None:
    try:
        return Call(op.name, dtype, case.label, make_plan(op, case.args, case.kwargs, conditions))
    except ChipLacks:
        return None
    except Decline as decline:
        return Call(op.name, dtype, case.label, None, str(decline))
