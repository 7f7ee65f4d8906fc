"""Puts our kernels over ATen's, and keeps the kernel underneath for the calls that we decline."""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from flag_gems.dispatch import numbers
from flag_gems.dispatch.numbers import accepting_numbers
from flag_gems.runtime import calls
from flag_gems.runtime.calls import prepare
from flag_gems.runtime.policy import IDLE_CALLS_BEFORE_REMOVAL
from flag_gems.runtime.registry import Op, aten_overload
from flag_gems.runtime.torch_adapter import (
    DispatchKey,
    DispatchKeySet,
    clear_dispatch_cache,
    dispatch_library,
    has_computed_kernel,
    kernel_at,
    parse_dispatch_key,
)
from flag_gems.runtime.tracing import hidden_from_dynamo
from flag_gems.templates.forms import form

all_idle = False
"""Whether every kernel passes calls on, active or not."""


def can_fall_back() -> bool:
    """Before torch 2.9 a replaced kernel is out of reach, so only composites can be handed back."""
    return hasattr(torch.library, "get_kernel")


def has_keys(op: Op, backend_key: str) -> bool:
    """Not every backend has a key for each sparse layout."""
    keys = op.keys(backend_key) if op.adapter and op.adapter.layout else ()
    return all(parse_dispatch_key(key) is not None for key in keys)


@functools.cache
def key_set(key: str) -> Any:
    return DispatchKeySet(parse_dispatch_key(key))


def no_kernel(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands for the kernel underneath on a new chip that has none."""
    raise NotImplementedError(
        "flag_gems did not take this call, and the device has no kernel of its own for it. "
        "flag_gems.report() gives the reason."
    )


class Override:
    """One overload, registered until `remove`. While it is not active, it passes calls on.

    Making one changes nothing, so that its owner can hold it before an interrupt could lose it.
    """

    def __init__(
        self,
        op: Any,
        overload: str,
        key: str,
        library: torch.library.Library | None,
        on_idle: Callable[["Override"], None] | None,
    ) -> None:
        self.active = self.is_registered = False
        self._op, self._overload, self._key = op, overload, key
        self._lent, self._on_idle, self._idle_calls = library, on_idle, 0
        self._aten = aten_overload(overload)
        self._own: Any = None
        self._kernels: dict[str, Callable[..., Any]] = {}

    def register(self) -> None:
        """After `remove` it may be called again, if the kernels underneath are the same."""
        overload, op = self._overload, self._op
        adapter = op and op.adapter
        # All are made first: a kernel on the backend key changes what the autograd key resolves to.
        self._kernels = self._kernels or {
            key: self._adapted(adapter.attempts[overload], self._previous(key))
            if adapter
            else self._planned(op, overload, self._previous(key), key)
            for key in (op.keys(self._key) if op else [self._key])
        }
        # Not a `Library`, which would make PyTorch refuse other libraries' kernels while ours is idle.
        self._own = None if self._lent else dispatch_library("IMPL", "aten", "", __file__, 0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is overridden.
            for key, kernel in self._kernels.items():
                if self._lent:
                    _register(self._lent, overload, kernel, key, with_keyset=bool(adapter))
                else:
                    self._own.impl(overload, key, kernel, bool(adapter))
        clear_dispatch_cache(self._aten)
        self.is_registered = True

    def remove(self) -> None:
        self.is_registered = False
        if self._own is not None:
            self._own.reset()
            clear_dispatch_cache(self._aten)

    def _idle(self) -> None:
        self._idle_calls += 1
        if self._on_idle and self._idle_calls % IDLE_CALLS_BEFORE_REMOVAL == 0:
            _call_after_kernels_return(functools.partial(self._on_idle, self))

    def _previous(self, key: str) -> Callable[..., Any]:
        if not has_computed_kernel(self._aten.name(), key):
            return no_kernel
        if key != "CPU" and (unwrapped := numbers.unwrapping(self._aten)):
            return unwrapped
        if can_fall_back():
            return torch.library.get_kernel(self._aten, key).call_boxed
        composite = kernel_at(self._aten, DispatchKey.CompositeImplicitAutograd)
        return lambda keys, *args, **kwargs: composite(*args, **kwargs)

    def _planned(self, op: Op, overload: str, native: Callable[..., Any], key: str) -> Callable[..., Any]:
        op, has_native = form(op, overload), native is not no_kernel
        native = accepting_numbers(self._aten, native)
        # No key lies below a backend's, so the set is made once, not handed over at each call.
        keys, is_random = key_set(key), op.is_random is not None

        @hidden_from_dynamo
        def kernel(*args: Any, **kwargs: Any) -> Any:
            weighs_speed = has_native and (calls.settings.auto if is_random else calls.settings.weighs_speed)
            if all_idle or not self.active:
                self._idle()
            elif prepared := prepare(op, args, kwargs, weighs_speed):
                return prepared[0](prepared[1])
            return native(keys, *args, **kwargs)

        return kernel

    def _adapted(self, attempt: Callable[..., Any], native: Callable[..., Any]) -> Callable[..., Any]:
        has_native = native is not no_kernel

        @hidden_from_dynamo
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if all_idle or not self.active:
                self._idle()
            elif (
                result := attempt(*args, **kwargs, weighs_speed=has_native and calls.settings.weighs_speed)
            ) is not None:
                return result
            return native(keys, *args, **kwargs)

        return kernel


class NumberGuard(Override):
    """For an overload in `device_numbers` that no op of ours is enabled for."""

    def _planned(self, op: Any, overload: str, native: Callable[..., Any], key: str) -> Callable[..., Any]:
        return hidden_from_dynamo(lambda *args, **kwargs: native(key_set(key), *args, **kwargs))


def _call_after_kernels_return(callback: Callable[[], None]) -> None:
    """Removing a kernel frees it, so that must wait until this thread has left it.

    A profile function hears of the script's next call. While a profiler has that place, the kernel stays.
    """

    @hidden_from_dynamo
    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        if all(caller.f_globals is not globals() for caller, _ in traceback.walk_stack(frame)):
            sys.setprofile(None)
            callback()

    if sys.getprofile() is None:
        sys.setprofile(on_event)


def _register(library: Any, overload: str, kernel: Callable[..., Any], key: str, with_keyset: bool) -> None:
    # Another library's Python kernel may be there already. Older versions have no way to say so.
    replace = {"allow_override": True} if can_fall_back() else {}
    library.impl(overload, kernel, key, with_keyset=with_keyset, **replace)
