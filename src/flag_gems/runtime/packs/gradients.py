"""Trains an `Operator`. Its backward is an op too, whose reference and cases follow from the forward's."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.backends import named_target
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.plan import Decline
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.registry import Case, Op
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.torch_adapter import disable_autocast, tree_flatten, tree_leaves, tree_unflatten
from flag_gems.runtime.tracing import hidden_from_dynamo, needs_grad


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor | TensorSpec) and x.dtype.is_floating_point


def backward_reference(reference: Callable[..., Any], grad_count: int) -> Callable[..., Any]:
    """Autograd's gradients of `reference`, from those of its results and then its arguments."""

    def gradients(*args: Any, **kwargs: Any) -> Any:
        is_higher_order = needs_grad(tree_leaves((args, kwargs)))
        leaves, structure = tree_flatten((args[grad_count:], kwargs))

        def own_input(x: Tensor) -> Tensor:
            # The view tells apart two arguments that are one tensor.
            return x.view_as(x) if is_higher_order and x.requires_grad else x.detach().requires_grad_()

        with torch.enable_grad():
            leaves = [own_input(x) if _is_float(x) else x for x in leaves]
            positional, named = tree_unflatten(leaves, structure)
            results = filter(_is_float, tree_leaves(reference(*positional, **named)))
            pairs = [pair for pair in zip(results, args[:grad_count], strict=True) if pair[0].requires_grad]
        found = torch.autograd.grad(
            [result for result, _ in pairs],
            list(filter(_is_float, leaves)),
            [grad for _, grad in pairs],
            create_graph=is_higher_order,
            materialize_grads=True,
        )
        return found[0] if len(found) == 1 else found

    return gradients


def backward_cases(op: Op) -> Callable[..., Iterator[Case]]:
    """Each case that `op` accepts, after a gradient for each of its results."""

    def cases(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
        for case in op.cases(dtype, tiny=tiny):
            with contextlib.suppress(Decline):
                plan = make_plan(op, case.args, case.kwargs, Conditions(named_target("interpreter")))
                results = plan.outputs if isinstance(plan.outputs, tuple) else (plan.outputs,)
                grads = [TensorSpec.dense(x.shape, x.dtype) for x in results if x and _is_float(x)]
                yield Case(case.label, (*grads, *case.args), case.kwargs)

    return cases


def run_with_backward(
    forward: Callable[[], Any], backward: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`forward` runs the planned call with these arguments, and `backward` is an `Operator`."""
    leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
    return _Differentiated.apply(forward, backward, structure, *leaves)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, forward: Callable[[], Any], backward: Any, structure: Any, *leaves: Any) -> Any:
        ctx.operator, ctx.structure = backward, structure
        ctx.constants = [None if isinstance(x, Tensor) else x for x in leaves]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in leaves))
        return forward()

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        leaves = [
            x if saved is None else saved for x, saved in zip(ctx.constants, ctx.saved_tensors, strict=True)
        ]
        args, kwargs = tree_unflatten(leaves, ctx.structure)
        with disable_autocast():  # As the forward kernel ran.
            found = tree_leaves(ctx.operator(*filter(_is_float, grads), *args, **kwargs))
        wanted = sum(map(_is_float, leaves))
        if len(found) != wanted or not all(map(_is_float, found)):
            raise TypeError(
                f"{ctx.operator.name} must return a gradient for each of the {wanted} floating-point tensors "
                f"among the arguments; it returned {sum(map(_is_float, found))}"
            )
        remaining = iter(found)
        return None, None, None, *(next(remaining) if _is_float(x) else None for x in leaves)
