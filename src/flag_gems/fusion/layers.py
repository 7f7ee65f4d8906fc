"""What happens to one call of a layer: its fused graph runs, or its own code does, with a reason."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack

from flag_gems.backends import active_backend
from flag_gems.fusion import account, choices, structure
from flag_gems.fusion.captures import Captures, Fused
from flag_gems.fusion.transformers import cache
from flag_gems.fusion.transformers.masks import LazyMask
from flag_gems.runtime.tracing import hidden_from_dynamo, obstacle, will_be_recomputed

Visit = Callable[[nn.Module], None]

_LEAST_ROUTED_ELEMENTS = 2**18
"""Of a layer's input. Below this the host bounds it, and would not win back the seconds of capturing."""

_FULL_CACHE = "its cache is not an empty one of keys and values"

_is_traced = torch.compiler.is_dynamo_compiling
_frame_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback
rehearsing = False
"""Whether the call only shows what a large one would do."""
before_layer: Callable[[nn.Module, int | None], None] | None = None
"""Told its input's size too, if it is small inference. With no optimizer, there is no other gap."""


class _Thread(threading.local):
    in_small_layer = False
    """Its children are small too, and need not be asked."""


_thread = _Thread()


class Layer:
    """One module's method that may be captured."""

    def __init__(
        self, module: nn.Module, captures: Captures, on_idle: Visit, on_first_fallback: Visit
    ) -> None:
        self.captures, self._on_idle = captures, on_idle
        self._on_first_fallback: Visit | None = on_first_fallback
        self.is_idle = self._has_fused = False
        self._device = active_backend().device
        self._parts = [weakref.ref(x) for x in module.modules() if x is not module]
        numbered = (x for x in module.modules() if type(vars(x).get("layer_idx")) is int)
        self._numbered = next(map(weakref.ref, numbered), lambda: None)

    def __call__(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        x = input_of(args, kwargs)
        if reason := announce(module, x):
            account.record(module, reason)
            _thread.in_small_layer = _is_inference()  # A child may be recomputed by itself.
            try:
                return original(module, *args, **kwargs)
            finally:
                _thread.in_small_layer = False
        made = self.captures.made
        try:
            found = self._why_not(x) or self._graph(original, module, args, kwargs)
            if isinstance(found, Fused) and found.sites:
                self._has_fused = True
                results = found.captured.run(original, module, args, kwargs)
                account.record(module, found.sites)
                return results
        except cache.Unfit:
            found = _FULL_CACHE
        finally:
            cache.current.cache = None
        if isinstance(found, str):
            account.record(module, found)
            if visit := self._on_first_fallback:
                self._on_first_fallback = None
                visit(module)
        elif not self._has_fused:
            self._on_idle(module)
        try:
            return original(module, *args, **kwargs)
        except Exception:
            if self.captures.made > made:  # The call was at fault, and not the layer.
                self.captures.forget_failures()
            raise

    def rehearse(self, original: Callable[..., Any], module: nn.Module, x: Tensor) -> bool:
        """Notes what a call would run, and runs nothing."""
        if is_captured := isinstance(found := self._graph(original, module, (x,), {}), Fused):
            account.record(module, found.sites)  # type: ignore[union-attr]
        return is_captured

    def _why_not(self, x: Tensor | None) -> str | None:
        if x is None:
            return "it is given no tensor"
        if reason := obstacle((x,)):
            return reason
        if x.device.type != self._device:
            return f"it is not on {self._device}"
        # Dynamo keeps no guard on these.
        if self._parts and structure.has_global_hooks():
            return "there are global hooks"
        if any(structure.is_compiled(part()) for part in self._parts):
            return "a part of it is compiled"
        return "a function mode is active" if has_function_mode() else None

    def _graph(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Fused | str:
        if (real := cache.find(args, kwargs)) is not None:
            if not cache.is_empty(real, getattr(self._numbered(), "layer_idx", None)):
                return _FULL_CACHE
            cache.current.cache, blank = real, cache.blank(real.__class__)
            args = tuple(blank if x is real else x for x in args)
            kwargs = {name: blank if x is real else x for name, x in kwargs.items()}
        args = tuple(x.placeholder if type(x) is LazyMask else x for x in args)
        kwargs = {name: x.placeholder if type(x) is LazyMask else x for name, x in kwargs.items()}
        arguments = {"forward": original, "module": module, "args": args, "kwargs": kwargs}
        return self.captures.graph_for(arguments, choices.ops_for(module))


def input_of(args: Any, kwargs: Any) -> Tensor | None:
    """The first tensor, of floats if there is one."""
    if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return args[0]
    tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
    return max(tensors, key=Tensor.is_floating_point, default=None)


def _is_inference() -> bool:
    return not (torch.is_grad_enabled() or will_be_recomputed())


def announce(module: nn.Module, x: Tensor | None) -> str | None:
    """Returns why capturing this call would not pay, if that is so."""
    reason = None if x is None else _why_it_would_not_pay(x)
    if before_layer:
        before_layer(module, x.numel() if x is not None and reason and _is_inference() else None)
    return reason


def _why_it_would_not_pay(x: Tensor) -> str | None:
    if rehearsing or x.is_nested or not choices.is_auto():
        return None
    if x.ndim > 2 and x.shape[1] == 1 and _is_inference():
        return "decoding would not repay capturing"
    if choices.is_routed() and x.is_floating_point() and x.numel() < _LEAST_ROUTED_ELEMENTS:
        return "too small to repay capturing"
    return None


def has_function_mode() -> bool:
    """A default device is the one kind that cannot matter."""
    if not torch._C._len_torch_function_stack():
        return False
    return any(type(mode).__name__ != "DeviceContext" for mode in _get_current_function_mode_stack())


class Method:
    """Stands in for one class's method, and knows the layers that run it."""

    def __init__(self, discover: Visit) -> None:
        self._discover = discover
        self.layers: dict[int, Layer | None] = {}
        """By the module's id. None for a module that is not captured."""

    def add(self, module: nn.Module, layer: Layer | None) -> None:
        if id(module) not in self.layers:
            weakref.finalize(module, self.layers.pop, id(module), None).atexit = False
        self.layers[id(module)] = layer

    @staticmethod
    def is_bypassed() -> bool:
        # The script's own compiler fuses for itself.
        return _is_traced() or _thread.in_small_layer or _frame_hook() is not None

    def __call__(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not choices.ops_for(module):
            return original(module, *args, **kwargs)
        if id(module) not in self.layers:  # A copy of a patched model, or a subclass that calls `super()`.
            self.add(module, None)
            self._discover(module)
        layer = self.layers[id(module)]
        if layer is None or layer.is_idle:
            return original(module, *args, **kwargs)
        return layer(original, module, args, kwargs)


hidden_from_dynamo(Method.is_bypassed, recursively=False)
