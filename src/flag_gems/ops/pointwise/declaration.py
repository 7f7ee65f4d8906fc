"""Declares the elementwise ops that need no planner of their own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import triton

from flag_gems.ops.pointwise import workloads
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import ANY, Input, Rule
from flag_gems.templates.elementwise import apply


def three_forms(name: str, variant: str = "", out: str = "") -> tuple[str, ...]:
    """The plain, `out=` and in-place overloads: `eq.Tensor`, `eq.Tensor_out` and `eq_.Tensor`."""
    suffix = f".{variant}" if variant else ""
    return f"{name}{suffix}", f"{name}.{out or (f'{variant}_out' if variant else 'out')}", f"{name}_{suffix}"


def gradient_forms(name: str) -> tuple[str, ...]:
    return name, f"{name}.grad_input"


def cases_of(inputs: int, *settings: Any, rule: Rule = ANY, **keywords: Any) -> Callable[..., Any]:
    """A call on so many tensors, followed by `settings`."""
    return functools.partial(workloads.elementwise, rule, inputs, settings, **keywords)


def elementwise(
    rule: Rule,
    aten: Sequence[str] = (),
    *,
    inputs: int | None = None,
    settings: Sequence[float] = (),
    cost: int = 1,
) -> Callable[[Callable[..., Any]], Any]:
    """Makes an op of a scalar function, named after it less a trailing underscore, and returns it jitted.

    The function takes the overloads' arguments in order: `inputs` tensors or numbers, by default those with
    no default value, and then numbers that take no part in promotion. `settings` are those, for benchmarks.
    """

    def register(function: Callable[..., Any]) -> Any:
        name, jitted = function.__name__.rstrip("_"), triton.jit(function)
        own = inspect.signature(function)
        names = list(own.parameters)
        count = inputs or len(names) - len(function.__defaults__ or ())

        def planner(ctx: Context, *args: Any, out: TensorSpec | None = None, **kwargs: Any) -> TensorSpec:
            bound = own.bind(*args, **kwargs)
            bound.apply_defaults()
            return apply(ctx, jitted, rule, bound.args[:count], bound.args[count:], out=out, cost=cost)

        vars(planner)["__signature__"] = as_planner(own)
        examples = cases_of(count, *settings, rule=rule)
        declare(name, aten=aten or three_forms(name), heavy=False, runtime_scalars=names, cases=examples)(
            planner
        )
        return jitted

    return register


def as_planner(signature: inspect.Signature) -> inspect.Signature:
    """Shapes files name a planner's arguments, and read them by their annotations."""
    context = inspect.Parameter("ctx", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=TensorSpec | None)
    own = (parameter.replace(annotation=Input) for parameter in signature.parameters.values())
    return signature.replace(parameters=[context, *own, out])
