"""Asks an op's planners for a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flag_gems.runtime.context import Conditions, Context
from flag_gems.runtime.plan import Decline, Launch, Plan
from flag_gems.runtime.registry import OPS, Case, Op
from flag_gems.runtime.shape_class import general_class
from flag_gems.runtime.signature import describe
from flag_gems.runtime.specs import TensorSpec


def make_plan(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], conditions: Conditions) -> Plan:
    """The plan of the first provider that accepts the call, or the last one's Decline.

    Tensors may be real or TensorSpecs.
    """
    spec_args, spec_kwargs, specs = describe(op, args, kwargs)
    decline = Decline("no provider")
    passed_over: list[tuple[str, str]] = []
    for provider in op.providers:
        if provider.overloads and op.aten[0] not in provider.overloads:
            continue
        ctx = Context(conditions, first_buffer=len(specs), op=op.name)
        ctx.class_prefix = f"{provider.name}: " if provider.from_pack else ""
        try:
            outputs = provider.planner(ctx, *spec_args, **spec_kwargs)
        except Decline as error:
            decline = error
            passed_over.append((provider.name, str(error)))
            continue
        results = outputs if isinstance(outputs, tuple) else (outputs,)
        _check_whole(results, ctx)
        moved = {spec.slot: spec.nbytes for spec in (*specs, *results) if isinstance(spec, TensorSpec)}
        if ctx.choice:
            shape_class = ctx.choice.shape_class
        else:
            launches = sum(isinstance(step, Launch) for step in ctx.steps)
            shape_class = ctx.class_prefix + general_class(
                op, provider.planner, spec_args, spec_kwargs, launches
            )
        return Plan(
            buffers=tuple(ctx.buffers),
            steps=tuple(ctx.steps),
            outputs=outputs,
            flops=ctx.flops,
            least_bytes=sum(moved.values()),
            choice=ctx.choice,
            weakness=ctx.weakness,
            does_less=ctx.does_less,
            shape_class=shape_class,
            first_buffer=len(specs),
            provider=provider.name,
            from_pack=provider.from_pack,
            passed_over=tuple(passed_over),
        )
    raise decline


def case_of(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Case:
    """The call without its data. Raises Decline for one that no planner could be shown."""
    # With no run-time scalars, numbers keep their values instead of becoming specs.
    spec_args, spec_kwargs, _ = describe(replace(op, runtime_scalars=frozenset()), args, kwargs)
    return Case("", tuple(spec_args), spec_kwargs)


def backward_of(op: Op, case: Case, plan: Plan) -> tuple[Op, Case] | None:
    """The call that will give the gradients of a planned one, if only our backward op can."""
    if op.backward_arguments is None:
        return None
    return OPS[f"{op.name}_backward"], Case(case.label, op.backward_arguments(plan.outputs, *case.args))


def _check_whole(results: Sequence[TensorSpec | None], ctx: Context) -> None:
    """A program returns its slots as allocated, so a planner that returned a view would lose it."""
    buffers = {buffer.slot: buffer for buffer in ctx.buffers}
    if any(result is not None and buffers.get(result.slot, result) != result for result in results):
        raise TypeError("a planner returned a view of a buffer; allocate each result in its final shape")
