"""Dynamo as a library: one call in, one guarded graph out. Fusion's uses of its private API are all here.

Nothing enters Dynamo's cache and no frame hook is set, so a script's own `torch.compile` meets none of this.
A name that this release lacks raises ImportError or AttributeError, and nothing is captured without it.
"""

import collections
import contextlib
import copy
import inspect
import itertools
import logging
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import convert_frame, guards, trace_rules
from torch._dynamo.hooks import Hooks
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import functions
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.lists import TupleVariable
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
from torch._subclasses import fake_impls

from flag_gems.fusion import effects, reasons, vetting
from flag_gems.fusion.opaque import nodes as opaque
from flag_gems.fusion.opaque.children import Path
from flag_gems.fusion.terms import path_of
from flag_gems.fusion.transformers import cache
from flag_gems.fusion.transformers.experts import stock_experts
from flag_gems.ops.quantized.linear_ops import fp8_linear, int8_linear

Arguments = dict[str, Any]
"""`forward`, `module`, `args` and `kwargs`."""
Backend = Callable[[fx.GraphModule], Callable[..., Any] | str]
"""Gives what to run in place of a graph, or why the layer's own code must."""

_SKIPPED_GUARDS = {
    "skip_nnmodule_hook_guards": "2.7",
    "skip_fsdp_guards": "2.7",
    "skip_tensor_guards_with_matching_dict_tags": "2.7",
    "skip_guards_on_constant_func_defaults": "2.9",
    "use_recursive_dict_tags_for_guards": "2.9",
}
"""Settings that must be turned off, each with the first release that has it."""
_SETTINGS = {
    # Change nothing that the layer does.
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "nested_graph_breaks": False,
    "suppress_errors": False,
    "caching_precompile": False,
    "record_runtime_overhead": False,
    "replay_side_effects": True,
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
    """With the reason, which lies in the layer. Any other exception is a fault of ours."""

    path: Path = ()
    """To the innermost module in which it lies."""


class _Reached(Exception):
    """The graph, with its inputs as arguments."""


def _call(forward: Any, module: Any, args: Any, kwargs: Any) -> Any:
    return forward(module, *args, **kwargs)


class Captured:
    def __init__(self, guarded: Any, scope: dict[str, Any], tracing: "_Tracing") -> None:
        self._names = [name for name in scope if name.startswith("__compiled_fn")]
        # Dynamo's wrappers lift a frame hook, and none is set when a captured layer runs.
        scope.update(dict.fromkeys(self._names, tracing.graph))
        self.run = types.FunctionType(guarded.code, scope)
        self.graph: Callable[..., Any] = tracing.graph
        self.changes_objects = tracing.changes_objects
        """Whether `run`, after the graph, writes to attributes, lists and the like."""
        self.accepts: Callable[[Arguments], bool] = guarded.guard_manager.check
        # A guard on an object's address must not pass for the next object that gets it.
        self._identities = []
        for each in tracing.identities:
            with contextlib.suppress(TypeError):
                self._identities.append(weakref.ref(each, self._expire))

    def _expire(self, _: object) -> None:
        self.accepts = lambda arguments: False

    def calling(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """`run`, with another function in the place of the graph."""
        return types.FunctionType(self.run.__code__, self.run.__globals__ | dict.fromkeys(self._names, graph))

    def inputs_for(self, *call: Any) -> Sequence[Any]:
        """What `run` would hand to the graph."""

        def stop(*inputs: Any) -> NoReturn:
            raise _Reached(*inputs)

        try:
            self.calling(stop)(*call)
        except _Reached as reached:
            return reached.args
        raise RuntimeError("Dynamo's code does not call its graph")


class _Tracing:
    """Watches one trace. Dynamo wraps or swallows what its callees raise, so the first error is kept here."""

    def __init__(self, backend: Backend, arguments: Arguments, learned: opaque.Learned) -> None:
        self._backend, self._cache = backend, cache.find(arguments["args"], arguments["kwargs"])
        self._expected = {child.path: (child, each) for child, each in learned.items()}
        self._paths: dict[int, list[Path]] = collections.defaultdict(list)
        for name, module in list(arguments["module"].named_modules(remove_duplicate=False))[1:]:
            self._paths[id(module)].append(tuple(name.split(".")))
        self.stopped_in: Path = ()
        self.error: Exception | None = None
        self.graph: Any = None
        self.has_begun = self.changes_objects = False
        self.identities: list[Any] = []

    def _keeping_errors(self, step: Callable[..., str | None], *args: Any) -> None:
        try:
            if reason := step(*args):
                raise NotCaptured(reason)
        except Exception as error:
            self.error = self.error or copy.copy(error).with_traceback(
                error.__traceback__
            )  # Dynamo adds to it.
            raise

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        reads = "tp_getattro_impl" if "tp_getattro_impl" in vars(TensorVariable) else "var_getattr"
        checks: list[tuple[type, str, Callable[..., str | None]]] = [
            (VariableBuilder, "__call__", self._value),
            (TensorVariable, reads, lambda _, tx, name: vetting.why_not_attribute(name, _running_module())),
            (SubgraphTracer, "create_node", self._node),
            (guards.CheckFunctionManager, "id_ref", lambda _, x, *rest: self.identities.append(x)),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, check in checks:
                stack.enter_context(
                    mock.patch.object(owner, name, self._checked(getattr(owner, name), check))
                )
            call = self._calling(UnspecializedNNModuleVariable.call_function)
            stack.enter_context(mock.patch.object(UnspecializedNNModuleVariable, "call_function", call))
            yield

    def _calling(self, trace_into: Any) -> Callable[..., Any]:
        def call_function(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            paths = self._paths.get(id(variable.value), [()])
            if any(path in self._expected for path in paths):
                found: list[Any] = []
                self._keeping_errors(lambda: found.append(self._opaque(variable, paths, tx, args, kwargs)))
                return found[0]
            try:
                return trace_into(variable, tx, args, kwargs)
            except Exception:
                self.stopped_in = self.stopped_in or paths[0]
                raise

        return call_function

    def _opaque(self, variable: Any, paths: Sequence[Path], tx: Any, args: Any, kwargs: Any) -> Any:
        """One node in the place of the module's call. When it runs, it finds the module by its path."""
        child, expectations = next(self._expected[path] for path in paths if path in self._expected)
        start, source = f"its {child.name} {child.reason}, and", getattr(variable.source, "name", "")
        if len(paths) > 1 or "_modules" not in (source() if callable(source) else source):
            raise NotCaptured(f"{start} has a second name")
        earlier = sum(x.child == child for x in map(opaque.opaque_of, tx.output.graph.nodes) if x)
        if earlier >= len(expectations) or (expected := expectations[earlier]) is None:
            raise NotCaptured(f"{start} returns no tensor, or is not always called")
        inputs: list[Any] = []
        takes_cache = False

        def argument(value: Any) -> Any:
            nonlocal takes_cache
            if isinstance(value := value.realize(), TensorVariable | SymNodeVariable):
                inputs.append(value.as_proxy())
                return opaque.Input(len(inputs) - 1)
            if type(value) is TupleVariable:
                return tuple(map(argument, value.items))
            if isinstance(value, ConstantVariable):
                return value.as_python_constant()
            if self._cache is not None and _object_of(value) is self._cache:
                takes_cache = True
                return opaque.CACHE
            raise NotCaptured(f"{start} is given more than tensors, constants and tuples")

        given = tuple(map(argument, args)), {name: argument(x) for name, x in kwargs.items()}
        call = opaque.Opaque(child, *given, expected, takes_cache)
        proxy = tx.output.create_proxy("call_function", call.target(), tuple(inputs), {})
        proxy.node.meta["opaque"] = call
        returned: Any = wrap_fx_proxy(tx, proxy)
        tensors = iter(returned.items if type(expected) is tuple else [returned])

        def result(each: Any) -> Any:
            if type(each) is tuple:
                return TupleVariable(list(map(result, each)))
            return ConstantVariable.create(None) if each is None else next(tensors)

        return result(expected)

    def _checked(self, method: Any, check: Callable[..., str | None]) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            self._keeping_errors(check, *args, *kwargs.values())
            return method(*args, **kwargs)

        return checked

    def _value(self, builder: Any, value: Any) -> str | None:
        self.has_begun = True
        return vetting.why_not_value(value, builder.tx.output.current_tx.f_globals.get("__name__", ""))

    def _node(self, tracer: Any, kind: str, *rest: Any) -> str | None:
        if len(tracer.graph.nodes) > _MOST_NODES:
            return f"it makes over {_MOST_NODES} calls"
        frame = tracer.output_graph.current_tx if kind.startswith("call") else None
        while frame is not None:
            # Before Python 3.11, handlers are on a stack and not in a table.
            is_covered = frame.current_instruction.exn_tab_entry or frame.block_stack
            is_torch = vetting.is_within(frame.f_globals.get("__name__", ""), ("torch",))
            if is_covered and not is_torch and vetting.catches(frame.f_code):
                return f"its {frame.f_code.co_name} catches errors"
            frame = getattr(frame, "parent", None)
        return None

    def compile(self, graph: fx.GraphModule, examples: Any) -> Any:
        self._keeping_errors(self._compile, graph)
        return self.graph

    def _compile(self, graph: fx.GraphModule) -> str | None:
        output = InstructionTranslator.current_tx().output
        # Dynamo traces through a function that the script compiled, which would then run eagerly.
        if any("._torchdynamo_" in guard.name for guard in output.guards):
            return "a part of it is compiled"
        # They only qualify the hooks in two other tables, which are guarded.
        output.guards.inner -= {x for x in output.guards if x.name.endswith("_hooks_with_kwargs")}
        self.changes_objects = any(
            isinstance(x.mutation_type, AttributeMutationExisting | ValueMutationExisting)
            and output.side_effects.is_modified(x)
            and not vetting.is_vetted(type(_object_of(x)).__module__)  # They undo what they set.
            for x in output.side_effects.id_to_variable.values()
        )
        if self.changes_objects and self._expected:  # A graph's writes come last, after its children's calls.
            child, _ = next(iter(self._expected.values()))
            return f"its {child.name} {child.reason}, and the layer changes an object"
        for node in graph.graph.nodes:
            if reason := effects.obstacle(node):
                self.stopped_in = tuple(filter(None, path_of(node).split(".")))
                return reason
        self.graph = self._backend(graph)
        return self.graph if isinstance(self.graph, str) else None


def _running_module() -> str:
    return InstructionTranslator.current_tx().output.current_tx.f_globals.get("__name__", "")


class Tracer:
    """Dynamo learns, among one tracer's captures, which sizes vary."""

    def __init__(self) -> None:
        self._code = _call.__code__.replace(co_name=f"layer_{next(_numbers)}")

    def capture(self, arguments: Arguments, backend: Backend, learned: opaque.Learned) -> Captured:
        """Runs nothing but the tracing. `learned` has the opaque children. Raises NotCaptured."""
        if torch._dynamo.config.disable:
            raise NotCaptured("Dynamo is disabled")
        scope: dict[str, Any] = {"__name__": "layer", "__builtins__": vars(__import__("builtins"))}
        frame = types.SimpleNamespace(
            f_code=self._code,
            f_globals=scope,
            f_locals=arguments,
            f_builtins=scope["__builtins__"],
            closure=(),
        )
        tracing, guarded = _Tracing(backend, arguments, learned), None
        with convert_frame.compile_lock, _quietly(), _as_eager_code_runs(), tracing.watching():
            convert: Any = convert_frame.convert_frame_assert(tracing.compile)
            try:
                converted = convert(frame, None, Hooks(), {})
            except Exception as error:  # Dynamo wraps, or passes on, whatever the layer's code raises.
                if not tracing.has_begun:
                    raise
                tracing.error = tracing.error or NotCaptured(reasons.why_untraceable(error))
            else:
                guarded = converted.guarded_code
        try:
            if isinstance(tracing.error, NotCaptured):
                tracing.error.path = tracing.stopped_in
            if tracing.error:
                raise tracing.error
            if guarded is None or tracing.graph is None:
                raise NotCaptured("it computes nothing")
            if not tracing.has_begun:
                raise RuntimeError("Dynamo did not show the values that it traced")
            return Captured(guarded, scope, tracing)
        finally:
            vars(tracing).clear()  # Dynamo keeps its backend, which must not keep the model.


class _Answers(dict[Any, Any]):
    """Code that asks whether it is being compiled takes the branch that it takes without us."""

    def __getitem__(self, question: Any) -> Any:
        answer = super().__getitem__(question)
        asker: Any = InstructionTranslator.current_tx().output.current_tx
        home = asker.f_globals.get("__name__", "")
        if question in (torch.compiler.is_compiling, torch.compiler.is_exporting):
            # Hugging Face's `kernels` asks only to reach the same function in a way that Dynamo can follow.
            return asker.f_code.co_name != "get" and home.startswith("kernels.")
        return answer if vetting.is_within(home, ("torch", "flag_gems")) else answer and False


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
def _quietly() -> Iterator[None]:
    """Drops the log records and warnings of tracing, and no other thread's."""
    thread, handle = threading.get_ident(), logging.Logger.handle

    def handle_others(logger: logging.Logger, record: logging.LogRecord) -> None:
        if threading.get_ident() != thread:
            handle(logger, record)

    # A filter asks its pattern's `match` about each message.
    ours = types.SimpleNamespace(match=lambda message: threading.get_ident() == thread)
    filters: Any = warnings.filters
    filters.insert(0, ignored := ("ignore", ours, Warning, None, 0))
    try:
        with mock.patch.object(logging.Logger, "handle", handle_others):
            yield
    finally:
        filters[:] = [x for x in filters if x is not ignored]


@contextlib.contextmanager
def _as_eager_code_runs() -> Iterator[None]:
    config, is_allowed = torch._dynamo.config, trace_rules.is_callable_allowed

    shared: Any = torch.compiler.config

    def stays_one_call(value: Any) -> bool:
        """Tracing an autograd function fixes its backward pass. transformers' are safe on fake tensors."""
        is_function = isinstance(value, type) and issubclass(value, torch.autograd.Function)
        is_kept = any(value is x for x in (stock_experts, fp8_linear, int8_linear)) or (
            is_function and value.__module__.startswith("transformers.")
        )
        return is_kept or is_allowed(value)

    settings = {key: x for key, x in _SETTINGS.items() if hasattr(config, key)}
    for key, release in _SKIPPED_GUARDS.items():
        if torch.__version__ >= release and getattr(config, key):
            settings[key] = False
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(settings))
        if hasattr(shared, "dynamic_sources"):
            stack.enter_context(shared.patch(dynamic_sources=r".*\.layer_idx$"))
        if hasattr(torch.ops.aten, "_grouped_mm"):
            grouped = {torch.ops.aten._grouped_mm.default: _fake_grouped_mm}
            stack.enter_context(mock.patch.dict(fake_impls.op_implementations_dict, grouped))
        # These caches would keep a function's defaults, or a parametrized module's class, and so the model.
        if hasattr(functions, "_spec_cache"):
            stack.enter_context(mock.patch.object(functions, "_spec_cache", {}))
        if hasattr(inspect, "_shadowed_dict_from_mro_tuple"):
            stack.callback(inspect._shadowed_dict_from_mro_tuple.cache_clear)
        questions: Any = torch_variables.tracing_state_functions  # In torch 2.7, the table itself.
        answers = _Answers(questions() if callable(questions) else questions)
        replacement = (lambda: answers) if callable(questions) else answers
        stack.enter_context(mock.patch.object(torch_variables, "tracing_state_functions", replacement))
        stack.enter_context(mock.patch.object(trace_rules, "is_callable_allowed", stays_one_call))
        yield


def _object_of(variable: Any) -> Any:
    """Not `getattr`: on some releases a list's `value` is a property, which raises if it holds a tensor."""
    return vars(variable).get("value")
