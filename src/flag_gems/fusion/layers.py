"""What happens to one call of a layer: its fused graph runs, or its own code does, with a reason."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from flag_gems.backends import active_backend
from flag_gems.fusion import account, bypass, checkpoints, choices, payoff, trial
from flag_gems.fusion.captures import Captures, Fused, Unseen
from flag_gems.fusion.opaque.children import Child
from flag_gems.fusion.opaque.nodes import Unexpected
from flag_gems.fusion.opaque.tape import Tape
from flag_gems.fusion.replay import state as replay
from flag_gems.fusion.swaps import Swap
from flag_gems.fusion.transformers import cache
from flag_gems.fusion.transformers.masks import LazyMask
from flag_gems.fusion.unpadding import state as unpadding
from flag_gems.runtime import calls, policy
from flag_gems.runtime.torch_adapter import FakeTensor, frame_hook
from flag_gems.runtime.tracing import hidden_from_dynamo, obstacle

if TYPE_CHECKING:
    from flag_gems.fusion.replay.layers import LayerReplay

Visit = Callable[[nn.Module], None]

_is_traced = torch.compiler.is_dynamo_compiling
is_dry_run = False
"""Whether the call only shows what a large one would do."""
before_layer: Callable[[nn.Module, bool], None] | None = None
"""Told whether the call is too small to fuse. With no optimizer, there is no other gap between steps."""


class _Thread(threading.local):
    runs_whole = False


_thread = _Thread()


def _run_whole(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """The layer's own code, and its children's."""
    _thread.runs_whole = True
    try:
        return original(module, *args, **kwargs)
    finally:
        _thread.runs_whole = False


def _call_child(child: nn.Module, args: Any, kwargs: Any) -> Any:
    return child._call_impl(*args, **kwargs)


def _run_taped(tape: Tape, *call: Any) -> Any:
    """As `_run_whole`, but each opaque child is tried by itself, as it is when a graph calls it."""

    def by_itself(child: nn.Module, args: Any, kwargs: Any) -> Any:
        _thread.runs_whole = False
        try:
            with trial.not_noting():
                return _call_child(child, args, kwargs)
        finally:
            _thread.runs_whole = True

    with tape.intercepting(by_itself):
        return _run_whole(*call)


class Layer:
    """One module's method that may be captured."""

    def __init__(
        self, module: nn.Module, swap: Swap, captures: Captures, on_idle: Visit, on_first_fallback: Visit
    ) -> None:
        self._swap, self.captures, self._on_idle = swap, captures, on_idle
        self._on_first_fallback: Visit | None = on_first_fallback
        self.is_idle = self._has_fused = False
        self.least_elements = [policy.LEAST_LAYER_ELEMENTS] * 2
        """Of its input under `policy="auto"` on a device, without gradients and with them."""
        self.parent = 0
        """The id of the module that holds it."""
        self.quiet_calls = 0
        """While it is unhooked, how many more small calls it need not announce."""
        self._kind, self._device = type(module).__name__, active_backend().device
        self._parts = [weakref.ref(x) for x in module.modules() if x is not module]
        self._compilations = -1
        """Their count when no part was compiled."""
        numbered = (x for x in module.modules() if type(vars(x).get("layer_idx")) is int)
        self._numbered = next(map(weakref.ref, numbered), lambda: None)

    def __call__(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        x, call, made = payoff.input_of(args, kwargs), (original, module, args, kwargs), self.captures.made
        if checkpoints.thread.repeating is not None:
            return self._run(checkpoints.repeated((self._swap, id(module))), call)
        if reason := self.announce(module, x):
            account.record(module, reason)
            return self._run(_run_whole, call)
        try:
            found = self._why_not(x) or self._graph(*call)
            if isinstance(found, str):
                account.record(module, found)
            elif isinstance(found, Unseen):
                account.record(module, found.reason)
                if not isinstance(x, FakeTensor):
                    return self._learning_call(found, call)
            elif found.sites:
                self._has_fused = True
                if found.least_elements > self.least_elements[torch.is_grad_enabled()]:
                    self.least_elements[torch.is_grad_enabled()] = found.least_elements
                    if reason := self._why_too_small(x):
                        account.record(module, reason)
                        return self._run(_run_whole, call)
                if not (found.is_tried or x is None or isinstance(x, FakeTensor)):
                    return self._first_call(found, x.device, call)
                return self._run(found, call)
            elif not self._has_fused:
                self._on_idle(module)
            return self._run(None, call)
        except Exception:
            if self.captures.made > made:  # The call may have been at fault, and not the layer.
                self.captures.forget_failures()
            raise

    def _run(self, choice: Fused | trial.Run | None, call: tuple[Any, ...]) -> Any:
        """With no choice the layer's own code runs, and each child is tried by itself."""
        original, module, args, kwargs = call
        if checkpoints.thread.open:
            checkpoints.note((self._swap, id(module)), choice)
        if isinstance(choice, Fused):
            try:
                through = self._replay.run_for(choice) if replay.is_on else None
                run = functools.partial(self._run_with_children, choice) if choice.children else choice.run
                results = run(original, module, args, kwargs, through)
            except cache.Unfit:
                account.record(module, cache.UNFIT)
            except Unexpected as surprise:
                self.captures.drop(choice)
                account.record(module, str(surprise))
                tape = surprise.tape
                tape.rewind()
                return _run_taped(tape, *call)
            else:
                account.record(module, choice.sites)
                return results
        elif choice:
            return choice(*call)
        self._visit_children(module)
        return original(module, *args, **kwargs)

    def _visit_children(self, module: nn.Module) -> None:
        if not self.is_idle and (visit := self._on_first_fallback):
            self._on_first_fallback = None
            visit(module)

    def _visit_opaque(self, module: nn.Module, children: Sequence[Child]) -> None:
        if self._on_first_fallback and not all(child.format for child in children):
            self._visit_children(module)

    def _run_with_children(self, fused: Fused, *call: Any) -> Any:
        self._visit_opaque(call[1], fused.children)
        tape = Tape(call[1], fused.children, fused.generators, keeps_inputs=False)
        return fused.run_taped(tape.watch_settings(), *call)

    def _learning_call(self, unseen: Unseen, call: tuple[Any, ...]) -> Any:
        # A child's graph would merge linear layers of a known format, and so keep their calls off the tape.
        choice = _run_whole if any(child.format for child in unseen.children) else None
        with (tape := Tape(call[1], unseen.children)).intercepting(_call_child):
            results = self._run(choice, call)
        unseen.learn(tape)
        return results

    @functools.cached_property
    def _replay(self) -> "LayerReplay":
        from flag_gems.fusion.replay.layers import LayerReplay  # It needs what capturing imports.

        return LayerReplay(self._kind, self.captures)

    def _first_call(self, fused: Fused, device: torch.device, call: tuple[Any, ...]) -> Any:
        module = call[1]
        try:
            if fused.children:
                self._visit_opaque(module, fused.children)
                verdict = trial.compare_on_tape(fused, _run_taped, _arguments(*call), device, *call)
            else:
                verdict = trial.compare(fused, _run_whole, device, *call)
        except cache.Unfit:
            return self._run(fused, call)
        is_excused = verdict.may_pass and self.captures.excuses_once()
        fused.fault = None if is_excused else verdict.refusal
        if verdict.is_stale:
            self.captures.drop(fused)
        if verdict.difference:
            feature = f"the fusion of {type(module).__name__}"
            fault = f"its graph is not its own code: {verdict.difference}"
            calls.turn_off(feature, fault)
            fused.fault = fault
        fused.is_tried = not is_excused
        if verdict.stands is None:
            return self._run(fused, call)
        checkpoints.note((self._swap, id(module)), verdict.stands)
        account.record(module, verdict.refusal or fused.fault or fused.sites)
        return verdict.results

    def announce(self, module: nn.Module, x: Tensor | None) -> str | None:
        """Returns why fusing this call would not pay, if that is so."""
        reason = self._why_too_small(x)
        if before_layer:
            before_layer(module, reason is not None)
        return reason

    def _why_too_small(self, x: Tensor | None) -> str | None:
        least = self.least_elements[torch.is_grad_enabled()]
        return None if x is None or is_dry_run else payoff.why_not(x, least)

    def part_ids(self) -> list[int]:
        return [id(part()) for part in self._parts]

    def capture_in_dry_run(self, original: Callable[..., Any], module: nn.Module, x: Tensor) -> bool:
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
        if self._compilations != (compilations := bypass.compilations):
            if any(bypass.is_compiled(part()) for part in self._parts):
                return "a part of it is compiled"
            self._compilations = compilations
        return bypass.why_not_anywhere() if self._parts else bypass.why_not()

    def _graph(
        self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
    ) -> Fused | Unseen | str:
        real = cache.find(args, kwargs)
        if real is not None and not cache.can_hide(real, getattr(self._numbered(), "layer_idx", None)):
            return cache.UNFIT
        return self.captures.graph_for(_arguments(original, module, args, kwargs), choices.ops_for(module))


def _arguments(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """As tracing and the guards see a call."""
    if (real := cache.find(args, kwargs)) is not None:
        blank = cache.blank_of(real)
        args = tuple(blank if x is real else x for x in args)
        kwargs = {name: blank if x is real else x for name, x in kwargs.items()}
    args = tuple(x.placeholder if type(x) is LazyMask else x for x in args)
    kwargs = {name: x.placeholder if type(x) is LazyMask else x for name, x in kwargs.items()}
    return {"forward": original, "module": module, "args": args, "kwargs": kwargs}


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
        return _is_traced() or _thread.runs_whole or frame_hook() is not None

    def __call__(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not choices.ops_for(module):
            return original(module, *args, **kwargs)
        if id(module) not in self.layers:  # A copy of a patched model, or a subclass that calls `super()`.
            self.add(module, None)
            self._discover(module)
        layer = self.layers[id(module)]
        if layer is None or (layer.is_idle and checkpoints.thread.repeating is None):
            return original(module, *args, **kwargs)
        if unpadding.may_pack():
            from flag_gems.fusion.unpadding import layers  # It builds on `Layer`.

            return layers.run(layer, original, module, args, kwargs)
        return layer(original, module, args, kwargs)


hidden_from_dynamo(Method.is_bypassed, recursively=False)
