"""What a graph does besides computing values, which limits where calls may be moved or merged."""

import contextlib
import inspect
import re
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from flag_gems.fusion import vetting
from flag_gems.fusion.opaque import nodes as opaque
from flag_gems.fusion.terms import name_of, value_of
from flag_gems.fusion.transformers import cache
from flag_gems.ops.linear.dropout import dropout
from flag_gems.runtime.torch_adapter import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    enter_autocast,
    exit_autocast,
    schemas_of,
    set_grad_enabled,
    tree_leaves,
    version_of,
)

_IN_PLACE_OPERATORS = frozenset(
    f"i{name}"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul")
)
_SWITCHES = (set_grad_enabled, enter_autocast, exit_autocast)
_HARMLESS = ("getitem", "setitem", "_assert", "_check", "_log_api_usage_once", "sym_constrain_range")
_KEEPS_STATISTICS = ("batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant")
"""These write their running statistics, though neither their names nor their schemas say so."""
_KNOWN_OPS = ("aten", "prims", "flag_gems", "transformers")
_KNOWN_FUNCTIONS = ("torch", "builtins", "math", "flag_gems", "transformers", "einops")
_FRESH_LAYOUTS = ("linear", "matmul", "bmm", "cat", "stack", "contiguous", "scaled_dot_product_attention")


def storage_of(value: Any) -> int | None:
    return (
        value.untyped_storage()._cdata
        if isinstance(value, Tensor) and value.layout == torch.strided
        else None
    )


def written_by(node: fx.Node) -> set[int | None]:
    """The storages that it may write."""
    name = name_of(node)
    if "out" in node.kwargs:
        written = node.kwargs["out"]
    elif name.startswith("torch._ops.") and any(x.is_mutable for x in schemas_of(node.target)):
        written = node.args, node.kwargs
    elif (
        name == "setitem" or name in _IN_PLACE_OPERATORS or name.endswith("_") or _gives_its_input(node, name)
    ):
        written = node.args[:1]
    elif name.endswith(_KEEPS_STATISTICS):
        written = [x for x in node.all_input_nodes[1:] if not isinstance(value_of(x), torch.nn.Parameter)]
    else:
        return set()
    return {storage_of(value_of(x)) for x in tree_leaves(written) if isinstance(x, fx.Node)} - {None}


def _gives_its_input(node: fx.Node, name: str) -> bool:
    """As with `inplace=True`, which may be given by position."""
    if getattr(node.target, "__module__", None) != "torch.nn.functional" or not node.all_input_nodes:
        return False
    is_idle_dropout = "dropout" in name and not node.kwargs.get("inplace", node.args[3:] == (True,))
    return not is_idle_dropout and value_of(node) is value_of(node.all_input_nodes[0])


def may_draw(node: fx.Node) -> bool:
    """Random numbers. A Python function that is no op of ATen's may do anything."""
    if not node.op.startswith("call") or is_switch(node):
        return False
    if opaque.opaque_of(node):
        return not opaque.is_linear(node)
    if isinstance(op := getattr(torch.ops.aten, name_of(node), None), OpOverloadPacket):
        return any(torch.Tag.nondeterministic_seeded in getattr(op, x).tags for x in op.overloads())
    is_foreign = inspect.isfunction(node.target) or name_of(node).startswith("torch._ops.")
    return is_foreign and not name_of(node).startswith("flag_gems.")


def results_of(graph: fx.Graph) -> list[Any]:
    """The values that the layer returns or keeps, or shows to an opaque child."""
    takers = (*graph.find_nodes(op="output"), *opaque.with_effects(graph))
    return [value_of(x) for node in takers for x in node.all_input_nodes]


def outside_storages(graph: fx.Graph) -> set[int | None]:
    """Those that the script can reach once the layer has returned."""
    values = [*map(value_of, graph.find_nodes(op="placeholder")), *results_of(graph)]
    values += tree_leaves([value_of(x) for x in opaque.with_effects(graph)])
    return set(map(storage_of, values)) - {None}


def saved_storages(values: Iterable[Tensor]) -> set[int | None]:
    """Those that PyTorch's own backward pass reads on its way from these traced values."""
    pending: list[Any] = [x.grad_fn for x in values]
    seen, saved = {None}, []
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            for name in (x.removeprefix("_raw") for x in dir(step) if x.startswith("_raw_saved_")):
                with contextlib.suppress(RuntimeError):  # The layer has changed it in place.
                    saved.append(getattr(step, "saved_tensors" if name == "_saved_tensors" else name, None))
    return set(map(storage_of, tree_leaves(saved)))


def is_switch(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target in _SWITCHES


def is_dropout(node: fx.Node) -> bool:
    """`F.dropout`."""
    return name_of(node) == "dropout" and inspect.isfunction(node.target)


def obstacle(node: fx.Node) -> str | None:
    """Why a graph with this node would not do just what the layer's own code does."""
    if isinstance(node.target, HigherOrderOperator):
        return "it has an autograd function, a checkpoint or a kernel of its own"
    is_call = node.op.startswith("call") and value_of(node) is None and not is_switch(node)
    if is_call and not any(part in f"{name_of(node)} {node.target}" for part in _HARMLESS):
        return f"it calls {name_of(node)} for its effect"
    if node.op == "call_function" and not _is_repeatable(node):
        return f"it calls {name_of(node)}, whose effects we do not know"
    if node.op == "placeholder" and not isinstance(value_of(node), Tensor | torch.SymInt | torch.SymFloat):
        return f"it hands an op a {type(value_of(node)).__name__}"
    return None


def why_not_opaque(graph: fx.Graph) -> str | None:
    """Why its opaque children must be called by the layer's own code. The reason follows one's name."""
    calls = [node for node in graph.nodes if opaque.opaque_of(node)]
    shared = [value_of(x) for node in calls for x in (node, *node.all_input_nodes)]
    shared += map(value_of, graph.find_nodes(op="placeholder"))
    # A run that starts again from its tape would make the write twice.
    if set(map(storage_of, tree_leaves(shared))) & set().union(*map(written_by, graph.nodes)):
        return "the layer changes a tensor in place"
    if cache.is_used_by(graph) and any(node.meta["opaque"].takes_cache for node in calls):
        return "it shares the cache with the layer"
    # A graph reads all its inputs before it calls anything.
    tensors = (str(x.target) for x in graph.find_nodes(op="placeholder") if isinstance(value_of(x), Tensor))
    is_stable = re.compile(r"^L_(kw)?args_|_parameters_|_buffers_").search
    if any(opaque.with_effects(graph)) and not all(map(is_stable, tensors)):
        return "the layer reads a tensor attribute that it may replace"
    return None


def _is_repeatable(node: fx.Node) -> bool:
    """Tracing does not look into a custom op, or a function that is allowed in graphs."""
    if isinstance(node.target, OpOverload | OpOverloadPacket):
        return str(node.target).partition(".")[0] in _KNOWN_OPS
    return "." not in name_of(node) or vetting.is_within(name_of(node), _KNOWN_FUNCTIONS)


@dataclass(frozen=True)
class Traits:
    """What running a graph twice must allow for."""

    written: Sequence[int]
    """The places of the inputs that it overwrites."""
    draws_on: frozenset[torch.device]
    has_half_floats: bool


def traits_of(graph: fx.Graph) -> Traits:
    written = set().union(*map(written_by, graph.nodes))
    inputs = enumerate(map(value_of, graph.find_nodes(op="placeholder")))
    tensors = {node: x for node in graph.nodes if isinstance(x := value_of(node), Tensor)}
    return Traits(
        [place for place, x in inputs if storage_of(x) in written or _was_written(x)],
        frozenset(x.device for node, x in tensors.items() if may_draw(node) and not x.is_meta),
        any(x.is_floating_point() and x.dtype.itemsize < 4 for x in tensors.values()),
    )


def _was_written(traced: Any) -> bool:
    return isinstance(traced, Tensor) and not traced.is_inference() and version_of(traced) > 0


def tensor_methods(graph: fx.Graph) -> set[str]:
    """The names of `Tensor` through which its methods and operators go."""
    names = {str(node.target) for node in graph.nodes if node.op == "call_method"}
    for node in graph.nodes:
        if getattr(node.target, "__module__", None) == "_operator":
            names |= {f"__{side}{name_of(node).rstrip('_')}__" for side in ("", "r")}
    return names


def exposed_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those whose strides later code could depend on."""
    exposed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        for user in node.users:
            name = name_of(user)
            if name not in _FRESH_LAYOUTS and not user.meta.get("copies_its_inputs"):
                is_foreign = "." in name and name != "builtins.getattr" and not opaque.is_linear(user)
                if (
                    user in exposed
                    or is_foreign
                    or may_draw(user)  # Numbers are drawn in memory order.
                    or name in ("output", "view", "view_as", "as_strided", "stride")
                ):
                    exposed.add(node)
    return exposed


class _Entered(threading.local):
    def __init__(self) -> None:
        self.autocasts: list[Any] = []


_entered = _Entered()


def _enter_autocast(*options: Any) -> None:
    _entered.autocasts.append(enter_autocast(*options))


def _exit_autocast(_: None = None) -> None:
    exit_autocast(_entered.autocasts.pop())


def runnable(graph: fx.Graph) -> Callable[..., Any]:
    """A graph has no `with`, so this leaves the modes that it entered when a call raises."""
    switches = [node for node in graph.nodes if is_switch(node)]
    for node in switches:
        own = {enter_autocast: _enter_autocast, exit_autocast: _exit_autocast}
        node.target = own.get(node.target, node.target)
    for node in filter(is_dropout, graph.nodes):
        node.target = dropout
    source = graph.python_code("self")
    # Not a GraphModule, which would print its source for the exception that ends a recomputation.
    exec(compile(source.src, "<fused layer>", "exec"), source.globals)
    forward = source.globals["forward"].__get__(_constants(graph))
    if not switches:
        return forward

    def unwinding(*inputs: Any) -> Any:
        depth, grad = len(_entered.autocasts), torch.is_grad_enabled()
        try:
            return forward(*inputs)
        except BaseException:
            while len(_entered.autocasts) > depth:
                _exit_autocast()
            set_grad_enabled(grad)
            raise

    return unwinding


def _constants(graph: fx.Graph) -> Any:
    names = {node.target.partition(".")[0] for node in graph.nodes if node.op in ("get_attr", "call_module")}
    return types.SimpleNamespace(**{name: getattr(graph.owning_module, name) for name in names})
