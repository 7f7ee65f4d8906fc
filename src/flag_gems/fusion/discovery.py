"""Finds a model's layers when it first runs, and puts our methods on the classes that may gain."""

import functools
import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fusion import account, bypass, checkpoints, choices, integrations, structure, swaps
from flag_gems.fusion.captures import Captures
from flag_gems.fusion.layers import Layer, Method
from flag_gems.fusion.payoff import input_of
from flag_gems.fusion.replay import state as replay
from flag_gems.fusion.transformers import attention, loss_fusion
from flag_gems.ops.fp8 import weights as fp8_weights
from flag_gems.runtime import policy
from flag_gems.runtime.torch_adapter import module_registration_hooks
from flag_gems.runtime.tracing import hidden_from_dynamo

_METHODS = ("forward", "_apply_gate")
"""transformers' experts keep their gate in the second, and may not be capturable whole."""
_FIRST_CALL = "_compiled_call_impl"
"""`nn.Module.__call__` runs this unless it is None. We set it on the class, and to None on each module."""

_SINGLE_OPS = frozenset(
    f"torch.nn.modules.{kind}"
    for kind in ("activation", "dropout", "flatten", "loss", "padding", "pooling", "upsampling")
)
"""A script may build one of these for every call, so the first of a class stands for all."""

_is_traced = torch.compiler.is_dynamo_compiling
_seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_unwatched: set[type] = set()
_captures: dict[object, Captures] = {}
_applied: frozenset[str] | None = frozenset()
"""None in the middle of a change."""
_registration_hooks: dict[Any, Any] = module_registration_hooks
_watched_layers: dict[int, Layer] = {}
"""The unhooked layers that watch for a large input, by their modules' ids."""
_on_rehooking: list[Callable[[], object]] = []


# TorchScript copies a module's attributes, and cannot type this one.
_unscripted = getattr(sys.modules.get("torch.jit._recursive"), "ignored_attributes", [])
_unscripted.append(_FIRST_CALL)


def select(ops: Collection[str], fused_loss: bool | None, replays: bool, unpad: bool | None) -> None:
    """Makes these, and no others, the ops that every model gets from us."""
    global _applied
    choices.fused_loss, choices.unpad = fused_loss, unpad
    rehook_layers()
    replay.turn(replays and not choices.OPS.isdisjoint(ops))
    if choices.FP8 in choices.selected and choices.FP8 not in ops:
        fp8_weights.release()
    if (chosen := frozenset([*ops, *[integrations.REPLAY] * replay.is_on])) == _applied:
        return
    _applied, choices.selected = None, (wanted := (choices.OPS | {choices.FP8}) & chosen)
    setattr(nn.Module, _FIRST_CALL, None)
    _registration_hooks.pop(__name__, None)
    for swap in swaps.unpinned():
        swap.remove()
    checkpoints.watch(bool(wanted) or swaps.are_any_pinned())
    for kind in _unwatched:
        if _FIRST_CALL in vars(kind):
            delattr(kind, _FIRST_CALL)
    _unwatched.clear()
    if _seen:
        for module in list(_seen.values()):
            if vars(module).get(_FIRST_CALL, ...) is None:
                del vars(module)[_FIRST_CALL]
        _seen.clear()
    if wanted:
        setattr(nn.Module, _FIRST_CALL, _first_call)
    if "cross_entropy" in wanted:
        _registration_hooks[__name__] = _on_registration
    integrations.start(chosen)
    _applied = chosen


def unhook_layers() -> None:
    """While layers are too small to fuse, they get their own methods back until `rehook_layers`.

    Of the outermost ones, the first of each stack still announces a call that may be large.
    """
    layers: dict[int, Layer] = {}
    for swap in swaps.unpinned():
        if isinstance(swap.run, Method):
            _on_rehooking.append(swap.install)
            swap.remove()
            layers |= {key: x for key, x in swap.run.layers.items() if x and not x.is_idle}
    inner = {part for layer in layers.values() for part in layer.part_ids()}
    firsts = {(x.parent, x.captures): key for key, x in reversed(layers.items()) if key not in inner}
    for key in firsts.values():
        if (module := _seen.get(key)) is not None and vars(module).get(_FIRST_CALL, ...) is None:
            _watched_layers[key], layers[key].quiet_calls = layers[key], policy.CALLS_BEFORE_REHOOKING
            del vars(module)[_FIRST_CALL]
    if __name__ in _registration_hooks:  # transformers slices its list of layers at every call.
        _on_rehooking.append(lambda: _registration_hooks.setdefault(__name__, _on_registration))
        del _registration_hooks[__name__]
    _on_rehooking.append(attention.suspend())


def rehook_layers() -> None:
    while _on_rehooking:
        _on_rehooking[-1]()
        _on_rehooking.pop()
    for module in map(_seen.get, _watched_layers):
        if module is not None:
            vars(module).setdefault(_FIRST_CALL, None)
    _watched_layers.clear()


def _on_registration(parent: nn.Module, name: str, child: nn.Module) -> None:
    if not _is_traced():
        loss_fusion.install(type(parent))


@functools.partial(hidden_from_dynamo, recursively=False)
def _first_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _is_traced():
        pass
    elif layer := _watched_layers.get(id(module)):
        layer.quiet_calls -= 1
        least = layer.least_elements[torch.is_grad_enabled()]
        if not (layer.quiet_calls > 0 and args and type(args[0]) is Tensor and args[0].numel() < least):
            _announce(layer, module, args, kwargs)
    elif type(module).__module__ in _SINGLE_OPS and not module._modules:
        _unwatched.add(type(module))
        setattr(type(module), _FIRST_CALL, None)
    else:
        _see(module)
    return module._call_impl(*args, **kwargs)


@hidden_from_dynamo
def _announce(layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> None:
    if id(module) not in _seen:  # It has the address of a layer that is gone.
        del _watched_layers[id(module)]
        _see(module)
    else:
        layer.announce(module, input_of(args, kwargs) if layer.quiet_calls > 0 else None)


@hidden_from_dynamo
def _see(model: nn.Module) -> None:
    for module in model.modules():
        _seen[id(module)] = module
        vars(module).setdefault(_FIRST_CALL, None)
    prepare(model)


def prepare(model: nn.Module, pinned: bool = False) -> None:
    """All that a model gets, at its first call or from `patch()`."""
    account.learn_paths(model)
    integrations.install_for(model, choices.OPS if pinned else _applied or (), pinned)
    if pinned:
        checkpoints.watch(True)
    discover(model, pinned)


def discover(model: nn.Module, pinned: bool = False, parent: nn.Module | None = None) -> None:
    """Down to the outermost layers. Their children are looked at only if they cannot be captured whole."""
    is_layer = structure.has_own_code(model) and not structure.holds_layers(model)
    if is_layer and not _may_have_a_pattern(model):
        return
    for name in _METHODS if is_layer else ():
        swap, layer = method_of(model, name)
        if swap and isinstance(swap.run, Method):
            captures = _captures.setdefault((swap.original, structure.signature(model)), Captures())
            if layer is None or layer.captures is not captures:
                captures.admit_model()
            layer = Layer(model, swap, captures, functools.partial(_rest, name), _discover_children)
            layer.parent = id(model if parent is None else parent)
            swap.run.add(model, layer)
            if name == "forward":
                account.expect(model, captures.latest_sites)
            _reach(model, swap, pinned)
            _reach(model, bypass.compilation_counter(), pinned)
    # A script may call any part of a patched model, and there is no first call to tell us.
    if pinned or not is_layer:
        _discover_children(model, pinned)


def _discover_children(module: nn.Module, pinned: bool = False) -> None:
    for child in module.children():
        discover(child, pinned, module)


def _may_have_a_pattern(layer: nn.Module) -> bool:
    from flag_gems.fusion.patterns import PATTERNS

    hints = frozenset().union(*(pattern.hints for pattern in PATTERNS))
    return structure.mentions(layer, hints) or any(pattern.may_be_in(layer) for pattern in PATTERNS)


def _reach(module: nn.Module, swap: swaps.Swap | None, pinned: bool) -> None:
    if swap is not None:
        swap.pinned |= pinned
        swap.install()
        swap.rebind(module)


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
