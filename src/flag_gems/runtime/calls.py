"""What happens to each call: run it on Triton or leave it to PyTorch, and count and log which."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from flag_gems.backends import active_backend
from flag_gems.runtime import engine, stats
from flag_gems.runtime.engine import Engine, Refusal, current_engine
from flag_gems.runtime.policy import Policy
from flag_gems.runtime.program import Action
from flag_gems.runtime.registry import Op

logger = logging.getLogger("flag_gems")

NO_KEYWORDS: Mapping[str, Any] = {}


class FallbackError(RuntimeError):
    """Raised under `strict=True` by a call that would have gone to PyTorch."""


class Unsupported(ValueError, RuntimeError):
    """Raised in place of a fallback, by an op that PyTorch cannot compute or would compute far worse."""


class CompileError(Unsupported):
    """One whose kernel, with the caller's functions in it, does not compile."""


@dataclass(frozen=True)
class Settings(Policy):
    strict: bool = False
    record: bool = False
    once: bool = False
    logged: set[str] = field(default_factory=set)
    patched: frozenset[str] = frozenset()
    """The ops whose ATen overloads come to us."""


settings = Settings()
replaying: Engine | None = None
"""While the C++ layer is on, the engine whose programs it runs."""
_suspended_threads: list[int] = []


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Meanwhile the calls that reach Python from this thread go to PyTorch, and are not counted."""
    _suspended_threads.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _suspended_threads.remove(thread)


def weighs_speed() -> bool:
    """For a layer's own choice of kernels. With no op enabled, as under `patch` alone, the default holds."""
    return settings.weighs_speed or (not settings.patched and active_backend().needs_evidence)


def prepare(
    op: Op,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] = NO_KEYWORDS,
    weighs_speed: bool = False,
    differentiated: bool = False,
    tentative: bool = False,
) -> tuple[Action, list[Any]] | None:
    """A program that the caller must now run, and its slots; or None, and the caller must fall back.

    A `tentative` caller has another way in to try, which accounts for the call if this one refuses it.
    """
    if _suspended_threads and threading.get_ident() in _suspended_threads:
        return None
    prepared: Any = (replaying or engine.current or current_engine()).look_up(
        op, args, kwargs, weighs_speed, differentiated
    )
    if type(entry := prepared[0]) is Refusal:
        if entry.host:
            return functools.partial(_on_host, entry.host, args, kwargs), prepared[1]
        if not tentative:
            fall_back(op, entry.reason, entry.by_policy)
        return None
    op.counter.triton += 1
    if settings.record:
        _log(op)
    return prepared


def _on_host(host: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], slots: Any) -> Any:
    return host(*args, **kwargs)


def prepare_or_raise(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any] = NO_KEYWORDS
) -> tuple[Action, list[Any]]:
    """As `prepare`, for an op that has no fallback."""
    if prepared := prepare(op, args, kwargs, tentative=True):
        return prepared
    entry, slots = (replaying or current_engine()).look_up(op, args, kwargs, False)
    if isinstance(entry, Refusal):
        raise unsupported(op, args, entry)
    return entry, slots  # This thread is suspended, but PyTorch has nothing to run.


def unsupported(op: Op, args: Sequence[Any], refusal: Refusal) -> Unsupported:
    kind, cause = Unsupported, f"the tile does not fit: {refusal.failure}"
    if not refusal.failure:
        tensors = [f"{tuple(x.shape)} of {x.dtype}" for x in args if isinstance(x, torch.Tensor)]
        cause = f"{refusal.reason}; found {', '.join(tensors[:3])}"
    elif "out of resource" not in refusal.failure:
        kind, cause = CompileError, f"its kernel did not compile: {refusal.failure}"
    return kind(f"{op.name} cannot compute this call: {cause}")


@contextlib.contextmanager
def blaming(users_code: str) -> Iterator[None]:
    """For a call with the user's Triton functions. The interpreter meets their faults only as it runs."""
    try:
        yield
    except Exception as error:
        is_run_fault = current_engine().device_type == "cpu" and not isinstance(error, Unsupported)
        if is_run_fault or isinstance(error, CompileError):
            raise CompileError(f"{users_code}: {type(error).__name__}: {error}") from error
        raise


def run(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Runs an op on real tensors, with no autograd; PyTorch computes what its planner declines."""
    if prepared := prepare(op, args, kwargs):
        program, slots = prepared
        return program(slots)
    return op.reference(*args, **kwargs)


def fall_back(op: Op, reason: str, by_policy: bool = False) -> None:
    """Accounts for a call that PyTorch is about to compute."""
    if settings.strict and not by_policy:
        raise FallbackError(f"{op.name} would fall back to PyTorch under strict=True: {reason}")
    op.counter.reasons[reason] += 1


def turn_off(feature: str, cause: object, by_policy: bool = False) -> None:
    """Accounts for a whole feature that cannot work, as when a library lacks a private name that it needs."""
    if settings.strict and not by_policy:
        error = FallbackError(f"{feature} would be turned off under strict=True: {cause}")
        raise error from (cause if isinstance(cause, BaseException) else None)
    if feature not in stats.turned_off:
        stats.turned_off[feature] = str(cause)
        warnings.warn(f"flag_gems turns off {feature}: {cause}", stacklevel=2)


def leave_to_pytorch(op: Op, reason: str) -> None:
    """As `fall_back`, in code that Dynamo may trace. There, counting would make the graph depend on it."""
    if not torch.compiler.is_dynamo_compiling():
        fall_back(op, reason)


def _log(op: Op) -> None:
    if not (settings.once and op.name in settings.logged):
        settings.logged.add(op.name)
        logger.debug("GEMS %s", op.name.upper())
