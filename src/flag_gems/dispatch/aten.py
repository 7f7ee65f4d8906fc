"""Puts our kernels over ATen's, and keeps the kernel underneath for the calls that we decline."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from flag_gems.backends import active_backend
from flag_gems.dispatch import numbers
from flag_gems.dispatch.numbers import accepting_numbers
from flag_gems.runtime import calls
from flag_gems.runtime.registry import Op, aten_overload
from flag_gems.runtime.tracing import hidden_from_dynamo
from flag_gems.templates.forms import form


def can_patch(op: Op) -> bool:
    """Before torch 2.9 a replaced kernel is out of reach, so only composites can be handed back."""
    return hasattr(torch.library, "get_kernel") or op.is_composite


def has_keys(op: Op) -> bool:
    """Not every backend has a key for each sparse layout."""
    keys = op.keys(active_backend().dispatch_key) if op.adapter and op.adapter.layout else ()
    return all(torch._C._parse_dispatch_key(key) is not None for key in keys)


def key_set(key: str) -> Any:
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(key))


def no_kernel(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands for the kernel underneath on a new chip that has none."""
    raise NotImplementedError(
        "flag_gems did not take this call, and the device has no kernel of its own for it. "
        "flag_gems.report() gives the reason."
    )


class Override:
    """One overload, registered until `remove`. In a caller's library it stays, and passes calls through.

    Making one changes nothing, so that its owner can hold it before an interrupt could lose it.
    """

    def __init__(self, op: Any, overload: str, key: str, library: torch.library.Library | None) -> None:
        self.active = False
        self._op, self._overload, self._key = op, overload, key
        self._own_library = None if library else torch.library.Library("aten", "IMPL")
        self._library = library or self._own_library
        self._aten = aten_overload(overload)

    def register(self) -> None:
        overload, op = self._overload, self._op
        # Taken first: a kernel on the backend key changes what the autograd key resolves to.
        previous = {key: self._previous(key) for key in (op.keys(self._key) if op else [self._key])}
        adapter = op and op.adapter
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel")
            for key, native in previous.items():
                if adapter:
                    kernel = self._adapted(adapter.attempts[overload], native)
                else:
                    kernel = self._planned(self._op, overload, native, key)
                _register(self._library, overload, kernel, key, with_keyset=bool(adapter))
        self._aten._dispatch_cache.clear()  # The Python dispatcher's, which torch.compile uses.

    def remove(self) -> None:
        if self._own_library is not None:
            self._own_library._destroy()
            self._aten._dispatch_cache.clear()

    def _previous(self, key: str) -> Callable[..., Any]:
        if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(self._aten.name(), key):
            return no_kernel
        if key != "CPU" and (unwrapped := numbers.unwrapping(self._aten)):
            return unwrapped
        if hasattr(torch.library, "get_kernel"):
            return torch.library.get_kernel(self._aten, key).call_boxed
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return lambda keys, *args, **kwargs: self._aten._op_dk(composite, *args, **kwargs)

    def _planned(self, op: Op, overload: str, native: Callable[..., Any], key: str) -> Callable[..., Any]:
        op, routable = form(op, overload), native is not no_kernel
        native = accepting_numbers(self._aten, native)
        # No key lies below a backend's, so the set is made once, not handed over at each call.
        keys, is_random = key_set(key), op.is_random is not None

        @hidden_from_dynamo
        def kernel(*args: Any, **kwargs: Any) -> Any:
            routed = routable and (calls.settings.auto if is_random else calls.settings.routed)
            if self.active and (prepared := calls.prepare(op, args, kwargs, routed)):
                program, slots = prepared
                return program(slots)
            return native(keys, *args, **kwargs)

        return kernel

    def _adapted(self, attempt: Callable[..., Any], native: Callable[..., Any]) -> Callable[..., Any]:
        routable = native is not no_kernel

        @hidden_from_dynamo
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            routed = routable and calls.settings.routed
            result = attempt(*args, **kwargs, routed=routed) if self.active else None
            return native(keys, *args, **kwargs) if result is None else result

        return kernel


class NumberGuard(Override):
    """For an overload in `device_numbers` that no op of ours is enabled for."""

    def _planned(self, op: Any, overload: str, native: Callable[..., Any], key: str) -> Callable[..., Any]:
        return hidden_from_dynamo(lambda *args, **kwargs: native(key_set(key), *args, **kwargs))


def _register(library: Any, overload: str, kernel: Callable[..., Any], key: str, with_keyset: bool) -> None:
    # Another library's Python kernel may be there already. Older versions have no way to say so.
    replace = {"allow_override": True} if hasattr(torch.library, "get_kernel") else {}
    library.impl(overload, kernel, key, with_keyset=with_keyset, **replace)
