"""`flag_gems.authoring.Operator`: an op as a user or a pack declares it."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.backends.files import UnknownNameError
from flag_gems.runtime import calls
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.packs.discovery import NAME_RULE, is_name
from flag_gems.runtime.packs.gradients import backward_cases, backward_reference, run_with_backward
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Case, Op, Planner, Provider, aten_overload
from flag_gems.runtime.specs import ScalarSpec, TensorSpec
from flag_gems.runtime.torch_adapter import OpOverloadPacket, has_kernel, has_kernel_for_key, schema_of
from flag_gems.runtime.tracing import is_traced, needs_grad, obstacle

# Which ATen overloads a pack may take over, and the arguments that its planner gets for them.


def _variants(name: str) -> list[str]:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    variants = packet.overloads() if isinstance(packet, OpOverloadPacket) else ()
    spelled = (name if variant == "default" else f"{name}.{variant}" for variant in variants)
    # The rest exist only in TorchScript.
    return [overload for overload in spelled if has_kernel(f"aten::{overload}")]


def _is_composed(overload: str) -> bool:
    has = functools.partial(has_kernel_for_key, f"aten::{overload}")
    return has("CompositeImplicitAutograd") and not has("CPU")


def overridable(written: str) -> str:
    """The overload's name as ops declare it. Raises ValueError if a pack cannot take it over."""
    overload = written.removeprefix("torch.ops.").removeprefix("aten::").removeprefix("aten.")
    overload = overload.removesuffix(".default")
    if overload not in (variants := _variants(overload.partition(".")[0])):
        others = f"; it has {', '.join(variants)}" if variants else ""
        raise UnknownNameError(f"ATen has no overload {written!r}{others}")
    schema = schema_of(aten_overload(overload))
    if any(argument.alias_info for argument in schema.arguments):
        raise ValueError(
            f"{overload} writes or views an argument. Name an overload that returns new tensors; "
            "its in-place and out= forms follow"
        )
    if _is_composed(overload):
        raise ValueError(f"PyTorch composes {overload} from other ops, with their gradients; override those")
    if not (schema.returns and all(str(result.type) == "Tensor" for result in schema.returns)):
        raise ValueError(f"{overload} returns something other than tensors")
    return overload


def forms_of(overload: str) -> tuple[str, ...]:
    """`overload`, then the `out=` and in-place overloads that take the same arguments."""

    def inputs(of: str) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in schema_of(aten_overload(of)).arguments if not x.is_out]

    name = overload.partition(".")[0]
    others = (each for each in (*_variants(name), *_variants(f"{name}_")) if each != overload)
    return overload, *(x for x in others if inputs(x) == inputs(overload) and not _is_composed(x))


def in_full(overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each of the schema's arguments with its value. The Python dispatcher omits those at their defaults."""
    arguments = schema_of(aten_overload(overload)).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | dict(kwargs)
    if unknown := [*args[len(arguments) :], *(given.keys() - {argument.name for argument in arguments})]:
        raise TypeError(f"{overload} takes no argument {unknown[0]!r}")
    if missing := [x.name for x in arguments if x.name not in given and not x.has_default_value()]:
        raise TypeError(f"{overload} needs the argument {missing[0]!r}")
    return [(argument, given.get(argument.name, argument.default_value)) for argument in arguments]


# An op as a pack declares it. Declaring registers nothing; loading the pack does.


class Operator:
    """An op of your own, from `planner(ctx, *arguments)`. See docs/authoring.md.

    Called, it runs the plan. `reference` computes the calls that are declined or traced, and with no
    `backward` those that need a gradient.
    """

    def __init__(
        self,
        name: str,
        planner: Planner,
        *,
        reference: Callable[..., Any],
        cases: Callable[..., Iterable[Case]],
        aten: str | None = None,
        runtime_scalars: Sequence[str] = (),
        backward: Planner | None = None,
    ) -> None:
        if not is_name(name):
            raise ValueError(f"{name!r} cannot be an op's name, which has {NAME_RULE}")
        self.name, self._planner = name, planner
        self._aten = None if aten is None else overridable(aten)
        self._signature = inspect.signature(planner)
        self.parameters = list(self._signature.parameters)[1:]
        plan, overloads = self._adapted(), forms_of(self._aten) if self._aten else ()
        op = declare(
            name,
            reference=reference,
            cases=cases,
            aten=overloads,
            runtime_scalars=runtime_scalars,
            listed=False,
        )(plan)
        self.alone: Op = replace(op, providers=[Provider(name, plan, from_pack=True)])
        """With no other provider before or after it."""
        self.called: Op = self.alone
        """What a direct call runs. Packs that declare one name share one op."""
        self.backward = self._declare_backward(backward, runtime_scalars) if backward else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args:  # The plan cache files a call under its first argument.
            bound = self._signature.bind_partial(None, **kwargs)
            args, kwargs = bound.args[1:], bound.kwargs
        tensors = _tensors_among([*args, *kwargs.values()])
        backward = self.backward if needs_grad(tensors) else None
        if reason := _needs_pytorch(tensors, has_backward=backward is not None):
            leave_to_pytorch(self.alone, reason)
            return self.alone.reference(*args, **kwargs)
        _load_packs()
        if backward is None:
            return calls.run(self.called, *args, **kwargs)
        if prepared := calls.prepare(self.called, args, kwargs):
            bound = self._signature.bind(None, *args, **kwargs)  # Gradients come in the parameters' order.
            bound.apply_defaults()
            program, slots = prepared
            return run_with_backward(lambda: program(slots), backward, bound.args[1:], bound.kwargs)
        return self.called.reference(*args, **kwargs)

    def _declare_backward(self, planner: Planner, runtime_scalars: Sequence[str]) -> "Operator":
        if self._aten:
            raise ValueError(
                f"{self.name} overrides {self._aten}, so it keeps PyTorch's gradient and takes no backward=. "
                "Override the ops that PyTorch's gradient calls instead"
            )
        taken = list(inspect.signature(planner).parameters)[1:]
        grad_count = len(taken) - len(self.parameters)
        if grad_count < 1 or taken[grad_count:] != self.parameters:
            raise ValueError(
                f"the backward of {self.name} must take ctx, a gradient for each floating-point result, and "
                f"then ({', '.join(self.parameters)}); it takes ({', '.join(['ctx', *taken])})"
            )
        return Operator(
            f"{self.name}_backward",
            planner,
            reference=backward_reference(self.alone.reference, grad_count),
            cases=backward_cases(self.alone),
            runtime_scalars=runtime_scalars,
        )

    def with_backward(self) -> list["Operator"]:
        return [self, self.backward] if self.backward else [self]

    def _adapted(self) -> Planner:
        """The planner gets what it declared, whichever op it is attached to."""

        @functools.wraps(self._planner)
        def plan(ctx: Context, *args: Any, **kwargs: Any) -> Any:
            if self._aten:
                args, kwargs = _as_in_schema(self._aten, args, kwargs)
            bound = self._signature.bind(ctx, *args, **kwargs)
            for name, value in bound.arguments.items():
                if name not in self.alone.runtime_scalars:
                    bound.arguments[name] = _constant(name, value)
            return self._planner(*bound.args, **bound.kwargs)

        return plan


def _as_in_schema(
    overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    values = in_full(overload, args, kwargs)
    for argument, value in values:
        if str(argument.type) == "Tensor":  # `x * 0.5` is mul.Tensor too.
            require(isinstance(value, TensorSpec) and not value.on_host, f"{argument.name} is a number")
    positional = tuple(value for argument, value in values if not argument.kwarg_only)
    return positional, {argument.name: value for argument, value in values if argument.kwarg_only}


def _constant(name: str, value: Any) -> Any:
    """Another provider of the op may have made a run-time scalar of what this one takes as a constant."""
    if isinstance(value, list):
        return [_constant(name, item) for item in value]
    if not isinstance(value, ScalarSpec):
        return value
    require(value.low == value.high, f"{name} is not among its runtime_scalars")
    return value.kind(value.low)


@functools.cache
def _load_packs() -> None:
    # Not on import: the pack that declares this op would be loaded while it was half imported.
    importlib.import_module("flag_gems.ops.catalog")


def _tensors_among(values: list[Any]) -> list[Tensor]:
    leaves = (x for value in values for x in (value if isinstance(value, list | tuple) else (value,)))
    return [x for x in leaves if isinstance(x, Tensor)]


def _needs_pytorch(tensors: list[Tensor], has_backward: bool) -> str | None:
    if not has_backward and needs_grad(tensors):
        return "a gradient is needed"
    return obstacle(tensors) or ("it is being traced" if any(map(is_traced, tensors)) else None)
