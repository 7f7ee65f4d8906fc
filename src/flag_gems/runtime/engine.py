"""The plan cache: from a call to a program that runs it, or to the reason why none does."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from flag_gems.backends import active_backend, device_target
from flag_gems.runtime import shape_recorder
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.packs.discovery import warn
from flag_gems.runtime.plan import Decline, NeedsData, Plan, Transfer
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.policy import TOO_SMALL, is_plainly_too_small, reason_for_native
from flag_gems.runtime.program import Action, Executor, KernelFailure
from flag_gems.runtime.registry import Op
from flag_gems.runtime.signature import call_device, call_key

CAPACITY = 8192


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    by_policy: bool = False
    """We could have run the call, and chose not to."""
    host: Callable[..., Any] | None = None
    """Computes the call from other planned ops, where no one plan can."""


def _refusal(decline: Decline, routed: bool) -> Refusal:
    if isinstance(decline, NeedsData):
        # It waits for the device between launches, so none of our host time is hidden.
        return Refusal(str(decline), by_policy=routed, host=None if routed else decline.host)
    return Refusal(str(decline), by_policy=isinstance(decline, Transfer))


def _pass_over(op: Op, pack: str, failure: KernelFailure) -> None:
    if (pack, _FAILED) not in op.counter.passed_over:
        op.counter.passed_over.add((pack, _FAILED))
        warn(f"passes over the pack {pack} for some {op.name} calls. {failure}")


_FAILED = "a kernel did not compile or fit"
_NO_STORAGE = Refusal("not a dense tensor")

if hasattr(torch._C, "_get_fp32_precision_getter"):
    # The older getter raises once a script has used the newer setter.
    def _tf32() -> bool:
        return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
else:
    _tf32 = torch._C._get_cublas_allow_tf32


def _torch_settings() -> tuple[bool, bool, torch.dtype]:
    return _tf32(), torch._C._get_deterministic_algorithms(), torch.get_default_dtype()


class Engine:
    def __init__(self, executor: Executor, device_type: str, forced: Mapping[str, Any] | None = None) -> None:
        self.executor = executor
        self.device_type = device_type
        self.forced = forced or {}
        self.cache: dict[tuple[Any, ...], Action | Refusal] = {}
        self._eviction = threading.Lock()
        self._warned: set[str] = set()

    def look_up(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        routed: bool,
        differentiated: bool = False,
    ) -> tuple[Action | Refusal, list[Any]]:
        """The program and the slots to call it with. A `routed` call is subject to `policy="auto"`."""
        try:
            parts, slots = call_key(op, args, kwargs)
        except RuntimeError:  # Sparse and nested tensors have no strides or no address.
            return _NO_STORAGE, []
        key = (op, routed, differentiated, _torch_settings(), *parts)
        entry = self.cache.get(key)
        if entry is None:
            entry = self._build(op, args, kwargs, slots, routed, differentiated)
            with self._eviction:
                if len(self.cache) >= CAPACITY:
                    del self.cache[next(iter(self.cache))]
                self.cache[key] = entry
        return entry, slots

    def plan(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device: torch.device,
        routed: bool,
        differentiated: bool = False,
    ) -> Plan | Refusal:
        if device.type != self.device_type:
            is_transfer = kwargs.get("device") is not None
            return Refusal(f"tensors are on {device.type}, not {self.device_type}", by_policy=is_transfer)
        target = self.executor.target(device)
        try:
            plan = make_plan(op, args, kwargs, Conditions(target, *_torch_settings(), self.forced, device))
        except Decline as decline:
            return _refusal(decline, routed)
        shape_recorder.record(op, args, kwargs, plan, _tf32())
        if routed and (reason := reason_for_native(op.name, plan, target, differentiated)):
            return Refusal(reason, by_policy=True)
        return plan

    def _build(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        slots: list[Any],
        routed: bool,
        differentiated: bool,
    ) -> Action | Refusal:
        try:
            device = call_device(slots)
            if routed and device.type == self.device_type and not shape_recorder.is_on():
                sizes = (x.numel() * x.itemsize for x in slots if isinstance(x, torch.Tensor))
                if is_plainly_too_small(op, args, sum(sizes), self.executor.target(device)):
                    return Refusal(TOO_SMALL, by_policy=True)
            plan = self.plan(op, args, kwargs, device, routed, differentiated)
            if isinstance(plan, Refusal):
                return plan
            try:
                program = self._program(op, args, kwargs, plan, device)
            except KernelFailure as failure:
                others = [
                    each for each in op.providers if not (each.from_pack and each.name == plan.provider)
                ]
                if len(others) in (0, len(op.providers)):
                    raise
                _pass_over(op, plan.provider, failure)
                return self._build(replace(op, providers=others), args, kwargs, slots, routed, differentiated)
            op.counter.providers.add(plan.provider)
            op.counter.passed_over.update(plan.passed_over)
            return program
        except Decline as decline:
            return _refusal(decline, routed)
        except KernelFailure as failure:
            if op.name not in self._warned:
                self._warned.add(op.name)
                warnings.warn(f"flag_gems leaves some {op.name} calls to PyTorch. {failure}", stacklevel=2)
            return Refusal(_FAILED)

    def _program(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan, device: torch.device
    ) -> Action:
        try:
            return self.executor.program(plan, device)
        except KernelFailure:
            if not (plan.choice and plan.choice.measured):
                raise
        # The table's variant fitted the call that was timed, but not this one.
        untuned = replace(self.executor.target(device), device_name=None)
        conditions = Conditions(untuned, *_torch_settings(), device=device)
        return self.executor.program(make_plan(op, args, kwargs, conditions), device)


@functools.cache
def _default_engine() -> Engine:
    backend = active_backend()
    # Imported on demand: a fork's interpreter may be absent or differ, and is never needed there.
    if backend.interpreted:
        from flag_gems.runtime.interpreter_executor import InterpreterExecutor

        logging.getLogger("flag_gems").warning(
            "flag_gems: no accelerator, so kernels run on the CPU in Triton's interpreter. "
            "This is for checking results, not for speed."
        )
        return Engine(InterpreterExecutor(device_target(backend, 0)), backend.device)
    from flag_gems.runtime.device_executor import DeviceExecutor

    return Engine(DeviceExecutor(backend), backend.device)


_substitute: Engine | None = None
on_change: list[Callable[[], None]] = []
"""Called when another engine becomes current, by whoever keeps plans of its own."""


def current_engine() -> Engine:
    return _substitute or _default_engine()


@contextlib.contextmanager
def using_engine(engine: Engine) -> Iterator[Engine]:
    """For tests and tools. It holds for every thread, since autograd runs backward on its own."""
    previous = _substitute
    _make_current(engine)
    try:
        yield engine
    finally:
        _make_current(previous)


def _make_current(engine: Engine | None) -> None:
    global _substitute
    _substitute = engine
    for notify in on_change:
        notify()
