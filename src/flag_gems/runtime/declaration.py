"""`declare`, the one way to make an op. Its schema, its exports and the op list derive from it."""

import collections
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NoReturn, TypeVar, Union, cast, get_args, get_origin

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from flag_gems.runtime import calls
from flag_gems.runtime.engine import Refusal, current_engine
from flag_gems.runtime.registry import OPS, Adapter, Case, Growth, Op, Planner, Provider, aten_overload
from flag_gems.runtime.specs import ScalarSpec, TensorSpec
from flag_gems.runtime.stats import counter
from flag_gems.runtime.torch_adapter import any_requires_grad, disable_autocast, schema_of
from flag_gems.runtime.tracing import (
    direct_apply,
    example,
    hidden_from_dynamo,
    is_batched,
    is_plain_eager,
    is_traced,
    needs_grad,
    obstacle,
    will_be_recomputed,
)

Function = TypeVar("Function", bound=Callable[..., Any])
Named = dict[str, Any]
SymInt = Annotated[int, "SymInt"]
"""An integer that `torch.compile` may leave symbolic."""

LIBRARY = torch.library.Library("flag_gems", "DEF")
PUBLIC: dict[str, Callable[..., Any]] = {}
"""What `flag_gems`, `flag_gems.ops` and `flag_gems.fused` export of the ops."""
_is_grad_enabled = torch.is_grad_enabled
# PyTorch's is the faster, where there is one.
_any_requires_grad = any_requires_grad or (lambda *args: needs_grad(args))


@dataclass(frozen=True)
class Gradient:
    save: Callable[..., Named]
    """`save(call, *results)` gives what backward needs besides the arguments that are not tensors."""
    backward: Callable[..., Named]
    """`backward(saved, needs, *grads)` gives the arguments' gradients. Results past `grads` have none."""
    is_differentiable: bool = True
    """If not, a second derivative is an error."""

    def rules(self, names: Sequence[str]) -> tuple[Callable[..., None], Callable[..., tuple[Any, ...]]]:
        """`setup_context` and `backward`, as autograd calls them, for an op with these parameters."""
        by_name, known = _record(names), frozenset(names)
        count = self.backward.__code__.co_argcount - 2

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            results = output if isinstance(output, tuple) else (output,)
            ctx.constants = {name: x for name, x in zip(names, inputs) if not isinstance(x, Tensor)}  # noqa: B905
            tensors: Named = {}
            for name, value in self.save(by_name(inputs), *results).items():
                (tensors if isinstance(value, Tensor) else ctx.constants)[name] = value
            ctx.tensor_names = list(tensors)
            ctx.save_for_backward(*tensors.values())
            ctx.set_materialize_grads(False)
            if len(results) > count:
                ctx.mark_non_differentiable(*[x for x in results[count:] if x is not None])

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
            found: Named = {}
            if grads[0] is not None or any(x is not None for x in grads[1:count]):
                saved = types.SimpleNamespace(**ctx.constants)
                vars(saved).update(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
                found = self.backward(saved, by_name(ctx.needs_input_grad), *grads[:count])
                if not known.issuperset(found):
                    raise TypeError(f"a gradient is given for {found.keys() - known}, which is no argument")
            return tuple(map(found.get, names))

        return setup_context, backward if self.is_differentiable else once_differentiable(backward)


def no_gradient(function: str, instead: str) -> Gradient:
    """Raises in the backward pass, so that inference on parameters needs no `torch.no_grad`."""

    def backward(saved: Any, needs: Any, grad: Tensor) -> NoReturn:
        raise NotImplementedError(f"flag_gems.{function} has no gradient; {instead}")

    return Gradient(lambda call, *results: {}, backward)


@dataclass(frozen=True, eq=False)
class CallableOp(Op):
    """Eager calls go straight to the plan. The custom op, which costs far more, serves tracing."""

    custom_op: Any = None
    differentiate: Callable[..., Any] | None = None
    """Runs a prepared call under autograd."""
    orders: Callable[..., Sequence[Sequence[int] | None]] | None = None
    falls_back: bool = True
    functions: list[str] = field(default_factory=list)

    def public(self, function: Function) -> Function:
        """Exports a function that reaches this op."""
        self.functions.append(function.__name__)
        PUBLIC[function.__name__] = function
        return function

    def __call__(self, *args: Any, weighs_speed: bool = False) -> Any:
        results = self.attempt(*args, weighs_speed=weighs_speed)
        return self.reference(*args) if results is None else results

    def attempt(self, *args: Any, weighs_speed: bool = False, is_plain: bool = False) -> Any:
        """The op's results, which may be (), or None when the caller must compute them with PyTorch.

        A caller that has just found `is_plain_eager` to hold may say so.
        """
        is_plain = is_plain or is_plain_eager(args)
        differentiated = (_is_grad_enabled() and _any_requires_grad(*args)) if is_plain else needs_grad(args)
        if differentiated and self.differentiate is None:
            return calls.leave_to_pytorch(self, "a gradient of a gradient")
        if not is_plain:
            if reason := obstacle(args):
                return calls.leave_to_pytorch(self, reason)
            if is_traced(args[0]):
                if not self._accepts_traced(args, weighs_speed):
                    return None
                results = self.custom_op(*args)
                return () if results is None else results
        if self.falls_back:
            weighs_backward = weighs_speed and (differentiated or will_be_recomputed())
            prepared = calls.prepare(self, args, calls.NO_KEYWORDS, weighs_speed, weighs_backward)
            if prepared is None:
                return None
        else:
            try:
                prepared = calls.prepare_or_raise(self, args)
            except calls.Unsupported:
                if not any(map(is_batched, args)):
                    raise
                return calls.leave_to_pytorch(self, "a batch of gradients")
        if differentiated and self.differentiate is not None:
            return self.differentiate(*args, prepared)
        program, slots = prepared
        results = program(slots)
        return () if results is None else results

    def attempt_in_place(self, written: Sequence[Tensor], *args: Any) -> bool:
        """Overwrites `written`, where nothing needs to see the write. Else returns False."""
        if needs_grad(args) or obstacle(args) or is_traced(args[0]):
            return False
        if not torch.is_inference_mode_enabled() and any(x.is_inference() for x in written):
            return False  # PyTorch refuses this write.
        prepared = calls.prepare(self, args, tentative=True)
        if prepared is None:
            return False
        program, slots = prepared
        program(slots)
        torch.autograd.graph.increment_version(written)
        return True

    def _accepts_traced(self, args: Sequence[Any], weighs_speed: bool) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return True  # It cannot trace a planner. The custom op falls back for itself.
        examples = [example(arg) for arg in args]
        plan = current_engine().plan(self, examples, {}, args[0].device, weighs_speed, needs_grad(args))
        if isinstance(plan, Refusal):
            if not self.falls_back:
                raise calls.unsupported(self, args, plan)
            calls.fall_back(self, plan.reason, plan.by_policy)
        return not isinstance(plan, Refusal)

    @hidden_from_dynamo
    def kernel(self, *args: Any) -> Any:
        """What the custom op does with real tensors."""
        if prepared := calls.prepare(self, args):
            program, slots = prepared
            return program(slots)
        return self._ordered_reference(*args)

    def _fake(self, *args: Any) -> Any:
        return self._ordered_reference(*args) if schema_of(self.custom_op).returns else None

    def _ordered_reference(self, *args: Any) -> Any:
        """The reference's results in the kernel's strides, which compiled code relies on."""
        with disable_autocast():
            results = self.reference(*args)
        if not schema_of(self.custom_op).returns:
            return None
        orders = dict(enumerate(self.orders([example(arg) for arg in args]) if self.orders else ()))
        if isinstance(results, Tensor):
            return _in_order(results, orders.get(0))
        return tuple(x if x is None else _in_order(x, orders.get(i)) for i, x in enumerate(results))


def declare(
    name: str,
    *,
    reference: Callable[..., Any] | None = None,
    cases: Callable[..., Iterable[Case]] = lambda dtype, tiny=False: (),
    aten: Sequence[str] = (),
    adapter: Adapter | None = None,
    aliases: Sequence[str] = (),
    heavy: bool = True,
    runtime_scalars: Sequence[str] = (),
    writes: Sequence[str] = (),
    gradient: Gradient | None = None,
    custom_op: bool = False,
    orders: Callable[[Any], Sequence[Sequence[int] | None]] | None = None,
    falls_back: bool = True,
    growth: Callable[..., Growth | None] | None = None,
    is_random: Callable[..., bool] | None = None,
    backward_arguments: Callable[..., tuple[Any, ...]] | None = None,
    may_do_less: bool = False,
    listed: bool = True,
) -> Callable[[Planner], CallableOp]:
    """Turns a planner, `planner(ctx, *the op's arguments)`, into an op. `Op` describes most of the keywords.

    - `reference` defaults to the first ATen overload, whose arguments the planner takes.
    - `custom_op`, which a `gradient` implies, defines `torch.ops.flag_gems.<name>` from the annotations.
    - `orders(call)` gives the memory order of that op's first results. The rest are contiguous.
    - Without `falls_back`, a call that the planner declines is an error that says why.
    - An op that is not `listed` is counted in `stats()`, but is in no catalog and overrides nothing.
    """

    def register(planner: Planner) -> CallableOp:
        signature = inspect.signature(planner)
        _, *parameters = signature.parameters.values()
        names = [parameter.name for parameter in parameters]
        if listed and name in OPS:
            raise ValueError(f"there is already an op named {name}")

        def located(keyword: str, given: Sequence[str]) -> frozenset[int | str]:
            if unknown := [each for each in given if each not in names]:
                raise ValueError(f"{keyword} names {unknown[0]!r}, which {name}'s planner does not take")
            return frozenset([*given, *map(names.index, given)])

        def by_name(function: Callable[..., Any] | None) -> Callable[..., Any] | None:
            if function is None:
                return None
            record = _record(names)
            return lambda args, *results: function(record(args), *results)

        scalars, written = located("runtime_scalars", runtime_scalars), located("writes", writes)
        overload, rules = None, None
        if custom_op or gradient:
            # Optional arguments that ask for a write are passed only by `attempt_in_place`.
            traced = [x for x in parameters if x.default is x.empty or x.name not in (*writes, "inplace")]
            mutated = writes if traced == parameters else ()
            tags = [
                torch.Tag.pt2_compliant_tag,
                *([torch.Tag.nondeterministic_seeded] if is_random and gradient else []),
            ]
            LIBRARY.define(name + _schema(traced, signature.return_annotation, mutated), tags=tuple(tags))
            overload = getattr(torch.ops.flag_gems, name).default
            rules = gradient.rules([parameter.name for parameter in traced]) if gradient else None
        op = CallableOp(
            name=name,
            providers=[Provider("flag_gems", planner)],
            aten=tuple(aten),
            adapter=adapter,
            aliases=tuple(aliases),
            reference=reference or _in_aten(aten),
            heavy=heavy,
            runtime_scalars=scalars,
            writes=written,
            cases=cases,
            counter=counter(name),
            growth=growth,
            is_random=is_random,
            backward_arguments=by_name(backward_arguments),
            may_do_less=may_do_less,
            custom_op=overload,
            differentiate=_under_autograd(name, *rules) if rules else None,
            orders=by_name(orders),
            falls_back=falls_back,
        )
        if overload:
            _implement(overload, op.kernel, op._fake, rules)
        if listed:
            OPS[name] = op
        return op

    return register


def declare_composed(
    name: str, *, fake: Callable[..., Any], gradient: Gradient
) -> Callable[[Function], Function]:
    """Gives a gradient to host code over other ops, which are planned, tuned and counted each by itself.

    A compiler sees one op, `torch.ops.flag_gems.<name>`, whose schema comes from the annotations. A dispatch
    mode sees every step, and so the scratch memory too. `fake` gives empty results for the same arguments.
    """

    def register(compute: Function) -> Function:
        signature = inspect.signature(compute)
        schema = _schema(list(signature.parameters.values()), signature.return_annotation, ())
        LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        overload, rules = getattr(torch.ops.flag_gems, name).default, gradient.rules([*signature.parameters])
        _implement(overload, hidden_from_dynamo(compute), fake, rules)
        differentiate = _under_autograd(name, *rules)

        def op(*args: Any) -> Any:
            if torch.compiler.is_compiling() or torch.compiler.is_dynamo_compiling():
                return overload(*args)
            if needs_grad(args):
                return differentiate(*args, (lambda given: compute(*given), args))
            return compute(*args)

        op.__name__, op.__doc__ = compute.__name__, compute.__doc__
        return cast(Function, op)

    return register


def _implement(overload: Any, kernel: Callable[..., Any], fake: Callable[..., Any], rules: Any) -> None:
    """`rules` are a `Gradient`'s, or None."""
    LIBRARY.impl(overload, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, fake, lib=LIBRARY)
    if rules:
        setup_context, backward = rules
        torch.library.register_autograd(overload, backward, setup_context=setup_context, lib=LIBRARY)


def _record(names: Sequence[str]) -> Callable[[Iterable[Any]], Any]:
    """Gives a call's values their parameters' names."""
    return functools.partial(tuple.__new__, collections.namedtuple("Call", names))  # type: ignore[misc]


_SCHEMA_TYPES = {TensorSpec: "Tensor", ScalarSpec: "float", torch.dtype: "ScalarType", SymInt: "SymInt"}


def _schema(parameters: Sequence[inspect.Parameter], results: Any, mutated: Sequence[str]) -> str:
    def described(place: int, parameter: inspect.Parameter) -> str:
        alias = f"(a{place}!)" if parameter.name in mutated else ""
        default = "" if parameter.default is parameter.empty else f"={parameter.default}"
        return f"{_schema_type(parameter.annotation)}{alias} {parameter.name}{default}"

    kinds = get_args(results) if get_origin(results) is tuple else () if results is None else (results,)
    arguments = ", ".join(described(*each) for each in enumerate(parameters))
    return f"({arguments}) -> ({', '.join(map(_schema_type, kinds))})"


def _schema_type(annotation: Any) -> str:
    if get_origin(annotation) in (Union, types.UnionType):
        first, *others = get_args(annotation)
        return _schema_type(first) + "?" * (type(None) in others)
    if get_origin(annotation) is Sequence:
        return f"{_schema_type(*get_args(annotation))}[]"
    return _SCHEMA_TYPES.get(annotation) or annotation.__name__


def _in_aten(aten: Sequence[str]) -> Callable[..., Any]:
    """The first overload, or the sibling that takes these arguments, as for a number in a tensor's place."""

    def reference(*args: Any, **kwargs: Any) -> Any:
        first = aten_overload(aten[0])
        try:
            return first(*args, **kwargs)
        except RuntimeError as error:
            if "Declaration: aten::" not in str(error):
                raise
        return first.overloadpacket(*args, **kwargs)

    return reference


def _in_order(x: Tensor, order: Sequence[int] | None) -> Tensor:
    order = tuple(order or range(x.ndim))
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _under_autograd(
    name: str, setup_context: Callable[..., None], gradients: Callable[..., Any]
) -> Callable[..., Any]:
    """A function of an op's arguments and, last, their prepared program."""

    @hidden_from_dynamo
    def forward(ctx: Any, *args: Any) -> Any:
        program, slots = args[-1]
        results = program(slots)
        setup_context(ctx, args[:-1], results)
        return results

    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Any) -> Any:
        return *gradients(ctx, *grads), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Gems{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    return direct_apply(function)
