"""An engine that has PyTorch compute each call again, and notes where the two disagree."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.backends import active_backend
from flag_gems.dispatch.aten import key_set
from flag_gems.dispatch.numbers import accepting_numbers
from flag_gems.ops.baselines import BASELINES
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls
from flag_gems.runtime.engine import Engine, Refusal, current_engine, using_engine
from flag_gems.runtime.program import Action
from flag_gems.runtime.registry import Op, aten_overload
from flag_gems.runtime.torch_adapter import disable_autocast
from flag_gems.toolkit.comparer import Rounding, difference, layout_difference

# Copies of a call's arguments, for PyTorch to compute on.


@dataclass(frozen=True)
class Arguments:
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        found: list[Any] = []
        self._mapped(found.append)
        return [value for value in found if isinstance(value, Tensor)]

    def copied(self) -> "Arguments":
        """With the same strides, and sharing memory where the originals do."""
        storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

        def copy(x: Any) -> Any:
            if type(x) is torch.Generator:
                return x.clone_state()
            if not isinstance(x, Tensor):
                return x
            if (storage := x.untyped_storage()) not in storages:
                storages[storage] = storage.clone()
            blank: Any = torch.empty(0, dtype=x.dtype, device=x.device)
            return blank.set_(storages[storage], x.storage_offset(), x.shape, x.stride())

        return self._mapped(copy)

    def in_fp64(self, jitter: float = 0.0, seed: int = 0) -> "Arguments":
        """`jitter` moves each value by up to that share of itself."""
        generator = torch.Generator().manual_seed(seed)

        def widen(x: Any) -> Any:
            if isinstance(x, torch.dtype) and x.is_floating_point:
                return torch.float64
            if not (isinstance(x, Tensor) and x.is_floating_point()):
                return x
            wide = x.to(torch.float64, copy=True)
            if jitter:
                noise = torch.empty(x.shape, dtype=torch.float64).uniform_(-1, 1, generator=generator)
                wide *= 1 + jitter * noise.to(x.device)
            return wide

        return self.copied()._mapped(widen)

    def _mapped(self, change: Callable[[Any], Any]) -> "Arguments":
        def walk(value: Any) -> Any:
            return [walk(item) for item in value] if isinstance(value, list | tuple) else change(value)

        return Arguments(walk(self.args), {name: walk(value) for name, value in self.kwargs.items()})

    def __str__(self) -> str:
        return ", ".join([*map(_spelled, self.args), *(f"{k}={_spelled(v)}" for k, v in self.kwargs.items())])


def _spelled(value: Any) -> str:
    if isinstance(value, Tensor):
        strides = "" if value.is_contiguous() else f" strides {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value[:8]))}{', ...' if len(value) > 8 else ''}]"
    return repr(value)


@dataclass(frozen=True)
class Checked:
    op: Op
    arguments: Arguments
    """As they were before the call."""
    fault: str | None

    @property
    def name(self) -> str:
        return self.op.aten[0] if _is_overload(self.op) else self.op.name

    def __str__(self) -> str:
        return f"{self.name}({self.arguments}): {self.fault or 'agrees'}"


class CheckingEngine(Engine):
    def __init__(self, engine: Engine, note: Callable[[Checked], None]) -> None:
        super().__init__(engine.executor, engine.device_type, engine.forced, engine.evidence)
        self._note = note

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Meanwhile this thread's calls go to PyTorch, and are not counted."""
        with calls.suspended(), torch.no_grad(), disable_autocast():
            yield

    def look_up(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        weighs_speed: bool,
        differentiated: bool = False,
    ) -> tuple[Action | Refusal, list[Any]]:
        entry, slots = super().look_up(op, args, kwargs, weighs_speed, differentiated)
        checked = functools.partial(self._checked, op, Arguments(args, kwargs))
        if not isinstance(entry, Refusal):
            return functools.partial(checked, entry), slots
        return replace(entry, host=entry.host and functools.partial(checked, entry.host)), slots

    def _checked(
        self, op: Op, given: Arguments, compute: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self.suspended():
            before = given.copied()
        results = compute(*args, **kwargs)
        with self.suspended():
            self._note(Checked(op, before, _fault(op, before, given, results)))
        return results


def _is_overload(op: Op) -> bool:
    return op is not OPS.get(op.name, op)


def _native(op: Op, arguments: Arguments) -> Any:
    if not _is_overload(op):
        return op.reference(*arguments.args, **arguments.kwargs)
    overload = aten_overload(op.aten[0])
    keys = key_set(active_backend().dispatch_key)
    return accepting_numbers(overload, overload.redispatch)(keys, *arguments.args, **arguments.kwargs)


def _listed(results: Any) -> list[Tensor | None]:
    return [] if results is None else [results] if isinstance(results, Tensor) else list(results)


def _is_random(op: Op, arguments: Arguments) -> bool:
    if _is_overload(op):
        return torch.Tag.nondeterministic_seeded in aten_overload(op.aten[0]).tags
    return op.name in BASELINES and BASELINES[op.name].is_random(*arguments.args, **arguments.kwargs)


def _observed(op: Op, before: Arguments, after: Arguments, results: Any) -> dict[str, Tensor | None]:
    """The results, and the other arguments, which the call may have written."""
    listed = _listed(results)
    others = {
        f"tensor argument {i}": x for i, x in enumerate(after.tensors) if not any(x is y for y in listed)
    }
    if op.name in BASELINES:
        kwargs = {name: value for name, value in before.kwargs.items() if name not in op.writes}
        listed = list(BASELINES[op.name].comparable(listed, *before.args, **kwargs))
    return {f"result {place}": result for place, result in enumerate(listed)} | others


def _fault(op: Op, before: Arguments, after: Arguments, results: Any) -> str | None:
    def computed(arguments: Arguments) -> dict[str, Tensor | None]:
        return _observed(op, before, arguments, _native(op, arguments))

    @functools.cache
    def in_fp64(jitter: float = 0.0, seed: int = 0) -> dict[str, Tensor | None]:
        with contextlib.suppress(RuntimeError):  # Some flags, and some chips, exclude fp64.
            return computed(before.in_fp64(jitter, seed))
        return wanted

    random, theirs = _is_random(op, before), before.copied()
    device = next((x.device for x in before.tensors if not x.is_cpu), torch.device("cpu"))
    try:
        with torch.random.fork_rng(
            [device] * (device.type != "cpu"), enabled=random, device_type=device.type
        ):
            native = _native(op, theirs)
    except Exception as error:
        return f"PyTorch raises {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if _is_overload(op):  # Our other ops choose their own layouts.
        # Some of PyTorch's kernels give a ready `out=` other strides. We keep the caller's.
        kept = [x for x, old in zip(after.tensors, before.tensors, strict=True) if old.shape == x.shape]
        for place, (got, made) in enumerate(zip(_listed(results), _listed(native), strict=True)):
            if fault := layout_difference(got, made, strides=not any(got is x for x in kept)):
                return f"result {place} {fault}"
    if random:
        return None

    wanted = _observed(op, before, theirs, native)
    floats = [x for x in before.tensors if x.is_floating_point()]
    accumulator = torch.finfo(torch.float64 if all(x.itemsize == 8 for x in floats) else torch.float32).eps
    for name, got in _observed(op, before, after, results).items():
        if got is None or (expected := wanted.get(name)) is None:
            continue

        def exact(jitter: float = 0.0, seed: int = 0, name: str = name) -> Any:
            return in_fp64(jitter, seed)[name]

        @functools.cache
        def sensitivity() -> float:
            moved = max(_largest(exact(accumulator, seed).double() - exact().double()) for seed in range(3))
            # At a jump, as in floor, it moves by far more than rounding could excuse.
            return 16 * min(moved, 64 * accumulator * max(map(_largest, floats), default=0))

        if got.shape == expected.shape and bool(
            (got == expected).all()
        ):  # The usual case needs nothing in fp64.
            continue
        # A fused op's fp32 statistics come from intermediates rounded to its inputs' dtype.
        fused = not _is_overload(op)
        dtypes = (
            [got.dtype, *(x.dtype for x in floats if fused)] if got.is_floating_point() else [torch.float64]
        )
        if fault := difference(got, exact(), Rounding.of(*dtypes, fused=fused), expected, sensitivity):
            return f"{name} {fault}"
    return None


def _largest(x: Tensor) -> float:
    return float(x.double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


# Keeps, for each op, how often it disagreed with PyTorch, and its first such call.


@dataclass
class Ledger:
    calls: int = 0
    disagreements: dict[str, dict[str, Any]] = field(default_factory=dict)

    def checking(self) -> AbstractContextManager[Any]:
        return using_engine(CheckingEngine(current_engine(), self._note))

    def _note(self, checked: Checked) -> None:
        self.calls += 1
        if checked.fault:
            self.disagreements.setdefault(checked.op.name, {"calls": 0, "first": str(checked)})["calls"] += 1

    def __str__(self) -> str:
        verdict = "These ops disagreed:" if self.disagreements else "All agreed."
        lines = [
            f"  {op}, in {x['calls']} calls. The first: {x['first']}" for op, x in self.disagreements.items()
        ]
        return "\n".join([f"Compared {self.calls} calls with PyTorch. {verdict}", *lines])
