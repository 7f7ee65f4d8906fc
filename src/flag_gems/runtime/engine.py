"""The plan cache: from a call to a program that runs it, or to the reason why none does."""

import collections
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
from flag_gems.runtime import policy, shape_recorder
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.packs.discovery import warn
from flag_gems.runtime.plan import Decline, NeedsData, Plan, Transfer
from flag_gems.runtime.planning import backward_of, case_of, make_plan
from flag_gems.runtime.program import Action, Executor, KernelFailure
from flag_gems.runtime.recognition import Recogniser, recogniser
from flag_gems.runtime.registry import Case, Op
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.signature import call_device, call_key
from flag_gems.runtime.torch_adapter import is_deterministic, uses_tf32
from flag_gems.runtime.tracing import needs_grad
from flag_gems.runtime.tuning import Evidence

CAPACITY = 8192
_RECOGNISERS_AN_ENTRY, _RECOGNISERS_A_SHAPE = 4, 8
"""An entry may need several, since guards also tell apart threads' modes and `requires_grad`."""


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    by_policy: bool = False
    """We could have run the call, and chose not to."""
    host: Callable[..., Any] | None = None
    """Computes the call from other planned ops, where no one plan can."""
    awaits_evidence: bool = False
    """A measurement could overturn it."""
    failure: str = ""
    """The compiler's own words, if it was the one to refuse."""


def _refusal(decline: Decline, weighs_speed: bool) -> Refusal:
    if isinstance(decline, NeedsData):
        # It waits for the device between launches, so none of our host time is hidden.
        return Refusal(str(decline), by_policy=weighs_speed, host=None if weighs_speed else decline.host)
    return Refusal(str(decline), by_policy=isinstance(decline, Transfer))


def _by_policy(reason: str) -> Refusal:
    return Refusal(reason, by_policy=True, awaits_evidence=reason not in (policy.TOO_SMALL, policy.RANDOM))


def _first_cause(error: BaseException) -> BaseException:
    """Triton wraps an error once for each function that it was inlining."""
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _pass_over(op: Op, pack: str, failure: KernelFailure) -> None:
    if (pack, _FAILED) not in op.counter.passed_over:
        op.counter.passed_over.add((pack, _FAILED))
        warn(f"passes over the pack {pack} for some {op.name} calls. {failure}")


_FAILED = "a kernel did not compile or fit"
_NO_STORAGE = Refusal("not a dense tensor")

_SETTINGS = (uses_tf32, is_deterministic, torch.get_default_dtype)


def _torch_settings() -> tuple[bool, bool, torch.dtype]:
    tf32, deterministic, dtype = _SETTINGS
    return tf32(), deterministic(), dtype()


@dataclass(slots=True)
class Cached:
    """What the cache holds for one kind of call."""

    entry: Action | Refusal
    workload: Workload | None
    """The call's shapes, if measuring it could change how it runs."""
    differentiated: bool
    calls: int = 0
    recognisers: int = 0


class Engine:
    def __init__(
        self,
        executor: Executor,
        device_type: str,
        forced: Mapping[str, Any] | None = None,
        evidence: Evidence | None = None,
    ) -> None:
        self.executor = executor
        self.device_type = device_type
        self.forced = forced or {}
        self.evidence = evidence or Evidence()
        self.cache: dict[tuple[Any, ...], Cached] = {}
        self._repeats: dict[tuple[Any, ...], list[tuple[Recogniser, Cached]]] = {}
        """The calls that have come more than once, newest first, by op and first argument's shape."""
        self._growing: dict[tuple[Any, ...], dict[int | None, Action | Refusal]] = {}
        self._eviction = threading.Lock()
        self._anticipated: set[tuple[Op, str]] = set()
        self._warned: set[str] = set()
        self.taken: set[str] = set()
        """The ops of which the policy has given us a call."""
        self._unused_plans = collections.Counter[str]()

    def adopt(self, evidence: Evidence) -> None:
        """Every call is planned afresh, and the policy asked again."""
        self.evidence, self.cache, self._repeats, self._growing = evidence, {}, {}, {}
        _notify()

    def look_up(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        weighs_speed: bool,
        differentiated: bool = False,
    ) -> tuple[Action | Refusal, list[Any]]:
        """The program and the slots to call it with. With `weighs_speed`, `policy="auto"` applies."""
        try:
            kind = (op, weighs_speed, differentiated, getattr(args[0], "shape", None))
            for recognise, known in self._repeats.get(kind, ()):
                if slots := recognise(args, kwargs):
                    known.calls += 1
                    return known.entry, slots
            parts, slots = call_key(op, args, kwargs)
        except RuntimeError:  # Sparse and nested tensors have no strides or no address.
            return _NO_STORAGE, []
        return self._by_key(op, args, kwargs, kind, parts, slots), slots

    def _by_key(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        kind: tuple[Op, bool, bool, Any],
        parts: list[Any],
        slots: list[Any],
    ) -> Action | Refusal:
        (_, weighs_speed, differentiated, shape), cache, repeats = kind, self.cache, self._repeats
        key = (op, weighs_speed, differentiated, settings := _torch_settings(), *parts)
        cached = cache.get(key)
        if cached is None:
            entry = self._grown(op, args, slots, weighs_speed, differentiated) or self._build(
                op, args, kwargs, slots, weighs_speed, differentiated
            )
            cached = self._keep(cache, key, Cached(entry, _workload(op, args, kwargs, entry), differentiated))
        elif cached.recognisers < _RECOGNISERS_AN_ENTRY and shape is not None:
            cached.recognisers += 1
            expected = dict(zip(_SETTINGS, settings, strict=True))
            if all(getattr(slot, "dtype", None) != torch.float32 for slot in slots):
                del expected[uses_tf32]  # The slowest to read.
            if new := recogniser(op, args, kwargs, expected):
                if len(repeats) >= CAPACITY:
                    repeats.clear()
                repeats[kind] = [(new, cached), *repeats.get(kind, [])[: _RECOGNISERS_A_SHAPE - 1]]
        cached.calls += 1
        return cached.entry

    def _grown(
        self, op: Op, args: Sequence[Any], slots: list[Any], weighs_speed: bool, differentiated: bool
    ) -> Action | Refusal | None:
        """What serves a decoding call from its second length on. The first may be all that there is."""
        if op.growth is None or len(op.providers) > 1 or (growth := op.growth(*args)) is None:
            return None
        # Which side is faster depends on the length, so that is asked again whenever it has doubled.
        octave = (growth.sizes[0] - 1).bit_length() if weighs_speed else None
        key = (op, weighs_speed, differentiated, _torch_settings(), *call_key(op, growth.constant, {})[0])
        if (known := self._growing.get(key)) is None:
            if len(self._growing) >= CAPACITY:
                self._growing.clear()
            self._growing[key] = {}
            return None
        if octave not in known:
            known[octave] = self._build(
                op, args, {}, slots, weighs_speed, differentiated, sizes=len(growth.sizes)
            )
        entry = known[octave]
        return entry if isinstance(entry, Refusal) else lambda slots: entry([*slots, *growth.sizes])

    def record(self, op: Op, specs: tuple[Any, ...]) -> None:
        """Shows the tuner a call that will be made only once it is measured ahead."""
        if (cached := self.cache.get((op, specs))) is None:
            workload = Workload(op, Case("", specs), uses_tf32())
            cached = self._keep(
                self.cache, (op, specs), Cached(_by_policy(policy.NOT_MEASURED), workload, False)
            )
        cached.calls += 1

    def _keep(self, cache: dict[tuple[Any, ...], Cached], key: tuple[Any, ...], cached: Cached) -> Cached:
        with self._eviction:
            if len(cache) >= CAPACITY:
                del cache[next(iter(cache))]
            cache[key] = cached
        return cached

    def plan(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device: torch.device,
        weighs_speed: bool,
        differentiated: bool = False,
        *,
        tuned: bool = True,
        sizes: int = 0,
    ) -> Plan | Refusal:
        if device.type != self.device_type:
            is_transfer = kwargs.get("device") is not None
            return Refusal(f"tensors are on {device.type}, not {self.device_type}", by_policy=is_transfer)
        if weighs_speed and op.is_random and op.is_random(*args):
            return _by_policy(policy.RANDOM)
        conditions = self._conditions(device, tuned)
        try:
            plan = make_plan(op, args, kwargs, conditions, sizes)
        except Decline as decline:
            return _refusal(decline, weighs_speed)
        shape_recorder.record(op, args, kwargs, plan, uses_tf32())
        if not weighs_speed:
            return plan
        if reason := policy.reason_for_native(op, args, kwargs, plan, conditions, differentiated):
            self._unused_plans[op.name] += 1
            return _by_policy(reason)
        self.taken.add(op.name)
        return plan

    def _build(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        slots: list[Any],
        weighs_speed: bool,
        differentiated: bool,
        tuned: bool = True,
        sizes: int = 0,
    ) -> Action | Refusal:
        try:
            device = call_device(slots)
            if weighs_speed and (reason := self._plain_reason_for_native(op, args, slots, device)):
                return _by_policy(reason)
            plan = self.plan(op, args, kwargs, device, weighs_speed, differentiated, tuned=tuned, sizes=sizes)
            if isinstance(plan, Refusal):
                return plan
            self._compile_ahead(op, args, kwargs, plan, device)
            try:
                program = self.executor.program(plan, device)
            except KernelFailure as failure:
                if plan.choice and plan.choice.measured:
                    # The table's variant fitted the call that was timed, but not this one.
                    return self._build(op, args, kwargs, slots, weighs_speed, differentiated, False, sizes)
                others = [
                    each for each in op.providers if not (each.from_pack and each.name == plan.provider)
                ]
                if len(others) in (0, len(op.providers)):
                    raise
                _pass_over(op, plan.provider, failure)
                return self._build(
                    replace(op, providers=others), args, kwargs, slots, weighs_speed, differentiated
                )
            op.counter.providers.add(plan.provider)
            op.counter.passed_over.update(plan.passed_over)
            return program
        except Decline as decline:
            return _refusal(decline, weighs_speed)
        except KernelFailure as failure:
            if op.name not in self._warned:
                self._warned.add(op.name)
                warnings.warn(f"flag_gems leaves some {op.name} calls to PyTorch. {failure}", stacklevel=2)
            return Refusal(_FAILED, failure=str(_first_cause(failure)))

    def _compile_ahead(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan, device: torch.device
    ) -> None:
        if (compile_ahead := getattr(self.executor, "compile_ahead", None)) is None:
            return
        launches = plan.launches
        if op.backward_arguments and needs_grad(args) and (op, plan.shape_class) not in self._anticipated:
            self._anticipated.add((op, plan.shape_class))
            backward, case = backward_of(op, case_of(op, args, kwargs), plan)  # type: ignore[misc]
            with contextlib.suppress(Decline):
                launches += make_plan(backward, case.args, {}, self._conditions(device)).launches
        if len(launches) > 1:
            compile_ahead(launches, device)

    def _conditions(self, device: torch.device, tuned: bool = True) -> Conditions:
        target = self.executor.target(device)
        target = target if tuned else replace(target, device_name=None)
        return Conditions(target, *_torch_settings(), self.forced, device, self.evidence)

    def _plain_reason_for_native(
        self, op: Op, args: Sequence[Any], slots: list[Any], device: torch.device
    ) -> str | None:
        """Known without planning, which costs a hundred small calls."""
        if op.is_random and op.is_random(*args):
            return policy.RANDOM
        if device.type != self.device_type or shape_recorder.is_on():
            return None
        target = self.executor.target(device)
        argument_bytes = sum(x.numel() * x.itemsize for x in slots if isinstance(x, torch.Tensor))
        if policy.is_plainly_too_small(op, argument_bytes, target):
            return policy.TOO_SMALL
        if op.name in self.taken or not policy.rests_on_shipped_table(op, target, self.evidence):
            return None
        has_hope = self._unused_plans[op.name] < policy.MOST_UNUSED_PLANS
        return None if has_hope and self.evidence.shipped_covers(target, op.name) else policy.NOT_MEASURED


def _workload(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], entry: Action | Refusal
) -> Workload | None:
    if isinstance(entry, Refusal) and not entry.awaits_evidence:
        return None
    if op.is_random and op.is_random(*args):
        return None
    inputs = {name: value for name, value in kwargs.items() if name not in op.writes}
    try:
        return Workload(op, case_of(op, args, inputs), uses_tf32())
    except Decline:
        return None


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


current: Engine | None = None
"""None until `current_engine` is first asked."""
on_change: list[Callable[[], None]] = []
"""For whoever keeps plans of its own. Called when the current engine, or its evidence, changes."""


def current_engine() -> Engine:
    global current
    current = current or _default_engine()
    return current


@contextlib.contextmanager
def using_engine(engine: Engine) -> Iterator[Engine]:
    """For tests and tools. It holds for every thread, since autograd runs backward on its own."""
    previous = current
    _make_current(engine)
    try:
        yield engine
    finally:
        _make_current(previous)


def _make_current(engine: Engine | None) -> None:
    global current
    current = engine
    _notify()


def _notify() -> None:
    for notify in on_change:
        notify()
