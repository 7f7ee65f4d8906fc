"""Finds a model's layers when it first runs, and puts our methods on the classes that may gain."""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from flag_gems.fusion import adam, choices, linear_loss, structure, swaps
from flag_gems.fusion.captures import Captures
from flag_gems.fusion.layers import Layer, Method, announce, input_of
from flag_gems.fusion.transformers import attention, experts, loss_fusion
from flag_gems.runtime.tracing import hidden_from_dynamo

_METHODS = ("forward", "_apply_gate")
"""transformers' experts keep their gate in the second, and may not be capturable whole."""
_FIRST_CALL = "_compiled_call_impl"
"""`nn.Module.__call__` runs this unless it is None. We set it on the class, and to None on each module."""

_seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_captures: dict[object, Captures] = {}
_applied: frozenset[str] | None = frozenset()
"""None in the middle of a change."""
_registration_hooks: dict[Any, Any] = torch_modules._global_module_registration_hooks
_lookouts: set[int] = set()
_on_waking: list[Callable[[], object]] = []


# TorchScript copies a module's attributes, and cannot type this one.
_unscripted = getattr(sys.modules.get("torch.jit._recursive"), "ignored_attributes", [])
_unscripted.append(_FIRST_CALL)


def select(ops: Collection[str], fused_loss: bool | None) -> None:
    """Makes these, and no others, the ops that every model gets from us."""
    global _applied
    choices.fused_loss = fused_loss
    wake()
    if (chosen := frozenset(ops)) == _applied:
        return
    _applied, choices.selected = None, (wanted := choices.OPS & chosen)
    setattr(nn.Module, _FIRST_CALL, None)
    _registration_hooks.pop(__name__, None)
    for swap in swaps.unpinned():
        swap.remove()
    attention.uninstall()
    if _seen:
        for module in list(_seen.values()):
            if vars(module).get(_FIRST_CALL, ...) is None:
                del vars(module)[_FIRST_CALL]
        _seen.clear()
    if wanted:
        setattr(nn.Module, _FIRST_CALL, _first_call)
    if "cross_entropy" in wanted:
        # A trainer may bind a model's `forward` before its first call, so these do not wait for that.
        linear_loss.install()
        _registration_hooks[__name__] = _on_registration
        loss_fusion.install_on_loaded_models()
    if choices.OPTIMIZER in chosen:
        adam.install()
    _applied = chosen


def doze(followers: Collection[int]) -> None:
    """While a model decodes, layers get their own methods back until `wake`.

    Each still announces its calls, but for the `followers`: the ids of those that run after another.
    """
    for swap in swaps.unpinned():
        if isinstance(swap.run, Method):
            _on_waking.append(swap.install)
            swap.remove()
            for module in map(_seen.get, swap.run.layers.keys() - followers):
                if module is not None and vars(module).get(_FIRST_CALL, ...) is None:
                    _lookouts.add(id(module))
                    del vars(module)[_FIRST_CALL]
    if __name__ in _registration_hooks:  # transformers slices its list of layers at every call.
        _on_waking.append(lambda: _registration_hooks.setdefault(__name__, _on_registration))
        del _registration_hooks[__name__]
    _on_waking.append(attention.suspend())


def wake() -> None:
    while _on_waking:
        _on_waking[-1]()
        _on_waking.pop()
    for module in map(_seen.get, _lookouts):
        if module is not None:
            vars(module).setdefault(_FIRST_CALL, None)
    _lookouts.clear()


def _on_registration(parent: nn.Module, name: str, child: nn.Module) -> None:
    if not torch.compiler.is_dynamo_compiling():
        loss_fusion.install(type(parent))


@functools.partial(hidden_from_dynamo, recursively=False)
def _first_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        _announce(module, args, kwargs) if id(module) in _lookouts and id(module) in _seen else _see(module)
    return module._call_impl(*args, **kwargs)


@hidden_from_dynamo
def _announce(module: nn.Module, args: Any, kwargs: Any) -> None:
    announce(module, input_of(args, kwargs))


@hidden_from_dynamo
def _see(model: nn.Module) -> None:
    if "attention" in choices.selected:
        attention.install()
    if experts.OP in choices.selected:
        experts.install(model)
    for module in model.modules():
        _seen[id(module)] = module
        vars(module).setdefault(_FIRST_CALL, None)
    discover(model)


def discover(model: nn.Module, pinned: bool = False) -> None:
    """Down to the outermost layers. Their children are looked at only if they cannot be captured whole."""
    if loss_fusion.takes_labels(type(model)) and "cross_entropy" in choices.ops_for(model):
        _reach(model, loss_fusion.install(type(model)), pinned)
    is_layer = structure.has_own_code(model) and not structure.holds_layers(model)
    if is_layer and not structure.mentions(model, _hints()):
        return
    for name in _METHODS if is_layer else ():
        swap, layer = method_of(model, name)
        if swap and isinstance(swap.run, Method):
            captures = _captures.setdefault((swap.original, structure.signature(model)), Captures())
            if layer is None:
                captures.admit_model()
            swap.run.add(model, Layer(model, captures, functools.partial(_rest, name), _discover_children))
            _reach(model, swap, pinned)
    # A script may call any part of a patched model, and there is no first call to tell us.
    if pinned or not is_layer:
        _discover_children(model, pinned)


def _discover_children(module: nn.Module, pinned: bool = False) -> None:
    for child in module.children():
        discover(child, pinned)


@functools.cache
def _hints() -> frozenset[str]:
    from flag_gems.fusion.patterns import PATTERNS

    return frozenset().union(*(pattern.hints for pattern in PATTERNS))


def _reach(module: nn.Module, swap: swaps.Swap | None, pinned: bool) -> None:
    if swap is not None:
        swap.pinned |= pinned
        swap.install()
        # accelerate's hooks keep the method that they wrap.
        for name, value in vars(module).items():
            if isinstance(value, types.MethodType) and value.__func__ is swap.original:
                vars(module)[name] = types.MethodType(swap.replacement, value.__self__)


def method_of(module: nn.Module, name: str) -> tuple[Any, Layer | None]:
    """The swap, and the module's layer in it if it has one."""
    swap = (
        swaps.swap_of(type(module), name, lambda: Method(discover))
        if structure.has_own_code(module)
        else None
    )
    return swap, swap.run.layers.get(id(module)) if swap and isinstance(swap.run, Method) else None


def _rest(method: str, fruitless: nn.Module) -> None:
    """Nothing in it or its children can be fused. A class of such layers gets its method back."""
    for module in fruitless.modules() if method == "forward" else [fruitless]:
        swap, layer = method_of(module, method)
        if layer:
            layer.is_idle = True
            if not swap.pinned and all(x is None or x.is_idle for x in swap.run.layers.values()):
                swap.remove()
