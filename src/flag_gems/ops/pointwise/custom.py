"""`flag_gems.pointwise`: a user's scalar function on the engine that runs ATen's elementwise ops."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from flag_gems.ops.pointwise.declaration import as_planner
from flag_gems.runtime import calls
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.registry import Op
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import hidden_from_dynamo, needs_grad
from flag_gems.templates.conventions import ARITHMETIC, TO_BOOL, Rule
from flag_gems.templates.elementwise import apply

_RULES = {"default": ARITHMETIC, "int_to_float": replace(ARITHMETIC, result="float"), "bool": TO_BOOL}


def pointwise(
    function: Any = None, *, promotion: str = "default", outputs: int = 1, backward: Any = None
) -> Any:
    """Decorates a Triton function of scalars, so that it takes tensors and numbers as `torch.add` does.

    `promotion` is "default", "int_to_float" or "bool". `backward(*output_grads, *inputs)` returns a
    gradient for each input; without one, asking for a gradient is an error.
    """
    if promotion not in _RULES:
        raise ValueError(f"promotion is {promotion!r}; it must be 'default', 'int_to_float' or 'bool'")
    if type(outputs) is not int or outputs < 1:
        raise ValueError(f"outputs is {outputs!r}; it must be how many values the function returns")
    if function is None:
        return functools.partial(pointwise, promotion=promotion, outputs=outputs, backward=backward)
    return PointwiseFunction(function, _RULES[promotion], outputs, backward)


class PointwiseFunction:
    def __init__(self, function: Any, rule: Rule, outputs: int, backward: Any) -> None:
        source = getattr(function, "fn", function)
        if not inspect.isfunction(source):
            raise TypeError(f"flag_gems.pointwise decorates a function, not {function!r}")
        functools.update_wrapper(self, source)
        self._signature, self._outputs = inspect.signature(source), outputs
        count = len(self._signature.parameters)
        self._op = _declared(source, triton.jit(source) if source is function else function, rule, outputs)
        self._backward = None if backward is None else PointwiseFunction(backward, ARITHMETIC, count, None)
        if self._backward and len(self._backward._signature.parameters) != outputs + count:
            raise TypeError(
                f"the backward of {self._op.name} must take {outputs} gradients and then its {count} inputs"
            )

    @hidden_from_dynamo
    def __call__(self, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
        name = self._op.name
        if kwargs or len(args) != len(self._signature.parameters):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        for parameter, value in zip(self._signature.parameters, args, strict=True):
            if not isinstance(value, Tensor | int | float):
                raise TypeError(f"{name}: {parameter} must be a tensor or a real number, not {value!r}")
        if not any(isinstance(value, Tensor) for value in args):
            raise TypeError(f"{name} needs at least one tensor")
        if out is not None and (self._outputs != 1 or not isinstance(out, Tensor)):
            raise TypeError(f"{name}: out= takes a tensor, for a function with one result")
        if not needs_grad((*args, out)):
            return self._run(args, out)
        if out is not None:
            raise RuntimeError(f"{name}: out= cannot be used where a gradient is needed")
        return _Differentiated.apply(self, *args)

    def _run(self, args: tuple[Any, ...], out: Tensor | None = None) -> Any:
        program, slots = calls.prepare_or_raise(self._op, args, {"out": out})
        results = program(slots)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return results


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: PointwiseFunction, *args: Any) -> Any:
        ctx.function, ctx.numbers = function, [None if isinstance(x, Tensor) else x for x in args]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in args))
        return function._run(args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if ctx.function._backward is None:
            raise RuntimeError(
                f"{ctx.function._op.name} has no gradient; give flag_gems.pointwise its backward= function"
            )
        args = [
            x if number is None else number for x, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)
        ]
        found = ctx.function._backward(*grads, *args)
        found = found if isinstance(found, tuple) else (found,)
        # Autograd sums each over the dimensions in which its input was broadcast.
        return None, *(
            x if wanted else None for x, wanted in zip(found, ctx.needs_input_grad[1:], strict=True)
        )


def _declared(source: Callable[..., Any], jitted: Any, rule: Rule, outputs: int) -> Op:

    def planner(ctx: Context, *inputs: Any, out: TensorSpec | None) -> Any:
        return apply(ctx, jitted, rule, inputs, out=out, results=outputs)

    planner.__module__ = source.__module__  # The C++ layer tells users' ops by this.
    own = inspect.signature(source)
    vars(planner)["__signature__"] = as_planner(own)
    options: Any = {"runtime_scalars": list(own.parameters), "writes": ["out"], "listed": False}
    return declare(source.__name__, reference=source, heavy=False, **options)(planner)
