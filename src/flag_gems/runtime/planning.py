"""Asks an op's planners for a plan."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flag_gems.runtime.context import Conditions, Context
from flag_gems.runtime.plan import Decline, Launch, Plan
from flag_gems.runtime.registry import OPS, Case, Op, Planner
from flag_gems.runtime.signature import describe
from flag_gems.runtime.specs import ScalarSpec, TensorSpec

# The shape class of a call whose planner has no variants, and so names none.

_LONGEST_LISTED = 4
_signature = functools.lru_cache(inspect.signature)


def general_class(
    op: Op, planner: Planner, args: Sequence[Any], kwargs: Mapping[str, Any], launches: int
) -> str:
    """Dtypes, layouts, options and sizes up to a power of two. An `out=` counts only if it adds a launch."""
    signature = _signature(inspect.unwrap(planner))
    known = {name: value for name, value in kwargs.items() if name in signature.parameters}
    bound = signature.bind_partial(None, *args, **known)
    bound.apply_defaults()
    words = (
        "x" if name in op.runtime_scalars and isinstance(value, int) else _word(value)
        for name, value in list(bound.arguments.items())[1:]
        if name != "out"
    )
    return " ".join([*words, f"launches{launches}"])


def _rounded(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


def _word(value: Any) -> str:
    match value:
        case TensorSpec():
            dtype = str(value.dtype).removeprefix("torch.").removeprefix("b" * value.dtype.is_floating_point)
            order = "".join(map(str, value.order))
            layout = "" if value.contiguous else f":order{order}" + ":gaps" * (not value.packed)
            return f"{dtype}[{'x'.join(str(_rounded(size)) for size in value.shape)}]{layout}"
        case list() | tuple() if len(value) > _LONGEST_LISTED:
            elements = sum(x.numel for x in value if isinstance(x, TensorSpec))
            return f"({_word(value[0])} of {_rounded(len(value))}, {_rounded(elements)} in all)"
        case list() | tuple():
            return f"({','.join(map(_word, value))})"
        case ScalarSpec() | float():
            return "x"
        case bool():
            return str(value)
        case int():
            return str(value if value <= 16 else _rounded(value))
        case None:
            return "-"
    return str(value).removeprefix("torch.")


def make_plan(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], conditions: Conditions, sizes: int = 0
) -> Plan:
    """The plan of the first provider that accepts the call, or the last one's Decline.

    Tensors may be real or TensorSpecs. The slots end with as many run-time integers as there are `sizes`.
    """
    spec_args, spec_kwargs, specs = describe(op, args, kwargs)
    specs += (growing := tuple(ScalarSpec(len(specs) + place, int) for place in range(sizes)))
    decline = Decline("no provider")
    passed_over: list[tuple[str, str]] = []
    for provider in op.providers:
        if provider.overloads and op.aten[0] not in provider.overloads:
            continue
        ctx = Context(conditions, first_buffer=len(specs), op=op.name)
        ctx.sizes = growing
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
            why_slower=ctx.why_slower,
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
    results = plan.outputs if isinstance(plan.outputs, tuple) else (plan.outputs,)
    return OPS[f"{op.name}_backward"], Case(case.label, op.backward_arguments(case.args, *results))


def _check_whole(results: Sequence[TensorSpec | None], ctx: Context) -> None:
    """A program returns its slots as allocated, so a planner that returned a view would lose it."""
    buffers = {buffer.slot: buffer for buffer in ctx.buffers}
    if any(result is not None and buffers.get(result.slot, result) != result for result in results):
        raise TypeError("a planner returned a view of a buffer; allocate each result in its final shape")
