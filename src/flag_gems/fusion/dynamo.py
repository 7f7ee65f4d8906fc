"""Dynamo as a library: one call in, one guarded graph out. Fusion's uses of its private API are all here.

Nothing enters Dynamo's cache and no frame hook is set, so a script's own `torch.compile` meets none of this.
"""

import contextlib
import itertools
import logging
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import convert_frame, guards, trace_rules
from torch._dynamo.hooks import Hooks
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import torch as torch_variables
from torch._subclasses import fake_impls

from flag_gems.fusion.transformers.experts import stock_experts

Arguments = dict[str, Any]
"""`forward`, `module`, `args` and `kwargs`."""
Backend = Callable[[fx.GraphModule], Callable[..., Any] | str]
"""Gives what to run in place of a graph, or why the layer's own code must."""

_SETTINGS = {
    # Guard on all that a script may change.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    # Change nothing that the layer does.
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "nested_graph_breaks": False,
    "suppress_errors": False,
    "caching_precompile": False,
    "record_runtime_overhead": False,
    # One graph serves every layer, and after the second length every length. Constants stay in it.
    "allow_unspec_int_on_nn_module": True,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "automatic_dynamic_local_pgo": False,
    "force_parameter_static_shapes": True,
    "specialize_float": True,
    "specialize_int": False,
}
_MOST_NODES = 1000
"""A loop over tokens would be traced token by token. A decoder layer with adapters has some 300."""
_numbers = itertools.count()


class NotCaptured(Exception):
    """With the reason."""


def _call(forward: Any, module: Any, args: Any, kwargs: Any) -> Any:
    return forward(module, *args, **kwargs)


class Captured:
    def __init__(self, guarded: Any, scope: dict[str, Any], identities: list[Any]) -> None:
        # These wrappers lift a frame hook, and none is set when a captured layer runs.
        for name in scope:
            while getattr(scope[name], "_torchdynamo_disable", False) and name.startswith("__compiled_fn"):
                scope[name] = scope[name].__wrapped__
        self.run = types.FunctionType(guarded.code, scope)
        self.accepts: Callable[[Arguments], bool] = guarded.guard_manager.check
        # A guard on an object's address must not pass for the next object that gets it.
        self._identities = []
        for each in identities:
            with contextlib.suppress(TypeError):
                self._identities.append(weakref.ref(each, self._expire))

    def _expire(self, _: object) -> None:
        self.accepts = lambda arguments: False


class Tracer:
    """Dynamo learns, among one tracer's captures, which sizes vary."""

    def __init__(self) -> None:
        self._code = _call.__code__.replace(co_name=f"layer_{next(_numbers)}")

    def capture(self, arguments: Arguments, backend: Backend) -> Captured:
        """Runs nothing but the tracing. Raises NotCaptured."""
        if torch._dynamo.config.disable:
            raise NotCaptured("Dynamo is disabled")
        scope: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(__import__("builtins"))}
        frame = types.SimpleNamespace(
            f_code=self._code,
            f_globals=scope,
            f_locals=arguments,
            f_builtins=scope["__builtins__"],
            closure=(),
        )
        refusals: list[str] = []

        def refuse(reason: str) -> NoReturn:
            refusals.append(reason)
            raise NotCaptured(reason)

        def compile_graph(graph: fx.GraphModule, examples: Any) -> Callable[..., Any]:
            # Dynamo traces through a function that the script compiled, which would then run eagerly.
            watched = torch._guards.TracingContext.get().guards_context.dynamo_guards
            if any("._torchdynamo_" in guard.name for guard in watched):
                refuse("a part of it is compiled")
            return refuse(run) if isinstance(run := backend(graph), str) else run

        def count(tracer: Any, *args: Any, **kwargs: Any) -> None:
            if len(tracer.graph.nodes) > _MOST_NODES:
                refuse(f"it makes over {_MOST_NODES} calls")

        identities: list[Any] = []
        try:
            with (
                convert_frame.compile_lock,
                _as_eager_code_runs(),
                _before(SubgraphTracer, "create_node", count),
                _before(
                    guards.CheckFunctionManager, "id_ref", lambda _, x, *args, **kwargs: identities.append(x)
                ),
            ):
                convert: Any = convert_frame.convert_frame_assert(compile_graph)
                guarded = convert(frame, None, Hooks(), {}).guarded_code
        except Exception as error:  # Dynamo wraps, or passes on, whatever the layer's code raises.
            cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            raise NotCaptured(
                refusals[0] if refusals else f"Dynamo cannot capture it: {cause[:100]}"
            ) from error
        if guarded is None:
            raise NotCaptured("it computes nothing")
        captured = Captured(guarded, scope, identities)
        identities.clear()
        return captured


def _before(owner: type, name: str, observe: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
    method = getattr(owner, name)

    def observed(*args: Any, **kwargs: Any) -> Any:
        observe(*args, **kwargs)
        return method(*args, **kwargs)

    return mock.patch.object(owner, name, observed)


class _Answers(dict[Any, Any]):
    """Code that asks whether it is being compiled takes the branch that it takes without us."""

    def __getitem__(self, question: Any) -> Any:
        if question not in (torch.compiler.is_compiling, torch.compiler.is_exporting):
            return super().__getitem__(question)
        # Hugging Face's `kernels` asks only to reach the same function in a way that Dynamo can follow.
        asker: Any = InstructionTranslator.current_tx().output.current_tx
        return asker.f_code.co_name != "get" and asker.f_globals["__name__"].startswith("kernels.")


def _fake_grouped_mm(mode: Any, op: Any, a: Any, b: Any, offs: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Older releases' own takes only bf16, though the op takes any float. This is the experts' form."""
    if (
        (a.ndim, b.ndim) != (2, 3)
        or a.dtype == torch.bfloat16
        or any(x is not None for x in (*args, *kwargs.values()))
    ):
        return NotImplemented
    return a.new_empty((a.shape[0], b.shape[2]))


@contextlib.contextmanager
def _as_eager_code_runs() -> Iterator[None]:
    config, is_allowed = torch._dynamo.config, trace_rules.is_callable_allowed

    shared: Any = torch.compiler.config

    def stays_one_call(value: Any) -> bool:
        """Tracing an autograd function fixes its backward pass. transformers' are safe on fake tensors."""
        is_function = isinstance(value, type) and issubclass(value, torch.autograd.Function)
        is_kept = value is stock_experts or (is_function and value.__module__.startswith("transformers."))
        return is_kept or is_allowed(value)

    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(config.patch({key: x for key, x in _SETTINGS.items() if hasattr(config, key)}))
        if hasattr(shared, "dynamic_sources"):
            stack.enter_context(shared.patch(dynamic_sources=r".*\.layer_idx$"))
        if hasattr(torch.ops.aten, "_grouped_mm"):
            grouped = {torch.ops.aten._grouped_mm.default: _fake_grouped_mm}
            stack.enter_context(mock.patch.dict(fake_impls.op_implementations_dict, grouped))
        answers = _Answers(torch_variables.tracing_state_functions())
        stack.enter_context(mock.patch.object(torch_variables, "tracing_state_functions", lambda: answers))
        stack.enter_context(mock.patch.object(trace_rules, "is_callable_allowed", stays_one_call))
        yield
