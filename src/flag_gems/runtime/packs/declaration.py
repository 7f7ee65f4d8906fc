"""An op as a pack declares it. Declaring registers nothing; loading the pack does."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flag_gems.runtime.context import Context
from flag_gems.runtime.packs.manifest import NAME_RULE, is_name
from flag_gems.runtime.packs.overloads import forms_of, in_full, overridable
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Case, Op, Planner, Provider
from flag_gems.runtime.specs import ScalarSpec, TensorSpec
from flag_gems.runtime.stats import counter


class Declaration:
    def __init__(
        self,
        name: str,
        planner: Planner,
        *,
        reference: Callable[..., Any],
        cases: Callable[..., Iterable[Case]],
        aten: str | None = None,
        runtime_scalars: Sequence[str] = (),
    ) -> None:
        if not is_name(name):
            raise ValueError(f"{name!r} cannot be an op's name, which has {NAME_RULE}")
        self.name, self._planner = name, planner
        self._aten = None if aten is None else overridable(aten)
        self._signature = inspect.signature(planner)
        self.parameters = list(self._signature.parameters)[1:]
        if unknown := [scalar for scalar in runtime_scalars if scalar not in self.parameters]:
            raise ValueError(f"runtime_scalars names {unknown[0]!r}, which {name}'s planner does not take")
        overloads = forms_of(self._aten) if self._aten else ()
        self.alone = Op(
            name=name,
            providers=[Provider(name, self._adapted(), from_pack=True)],
            aten=overloads,
            aliases=(),
            reference=reference,
            heavy=True,
            runtime_scalars=frozenset([*runtime_scalars, *map(self.parameters.index, runtime_scalars)]),
            writes=frozenset(),
            cases=cases,
            counter=counter(name),
        )
        """With no other provider before or after it."""
        self.called = self.alone
        """What a direct call runs. Packs that declare one name share one op."""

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
