"""A graph's first call is compared with the layer's own code. This is the net under faults unknown to us.

The graph runs first and leaves no trace, so the script sees the effects of one call. Neither side keeps its
activations while the other runs.
"""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from flag_gems.fusion.opaque import nodes
from flag_gems.fusion.opaque.tape import Tape
from flag_gems.fusion.sites import Unfused
from flag_gems.fusion.transformers import cache
from flag_gems.fusion.transformers.masks import LazyMask
from flag_gems.fusion.vetting import is_within
from flag_gems.runtime import calls, stats
from flag_gems.runtime.torch_adapter import disable_dispatch_modes, tree_leaves, uses_tf32

if TYPE_CHECKING:
    from flag_gems.fusion.captures import Fused

Run = Callable[..., Any]
"""Takes a layer's `forward`, its module, and the call's `args` and `kwargs`."""

_MOST_COMPARED = 2**14
"""Elements of each result."""
_ROUGH, _FINE = (2**-4, 1 / 8), (2**-9, 1 / 16)
"""How far an element may be off, and the share of them that may be further: a fused op rounds less often
than the layer's own, and that sends a few tokens to other experts."""
_FP8 = (2**-2, 1 / 16)
"""E4M3 leaves a matmul's results about 4% off, and those of experts 7%."""


class _Thread(threading.local):
    is_comparing = False


thread = _Thread()


@dataclass(frozen=True)
class Trial:
    difference: str | None = None
    stands: Run | None = None
    """Given if the run of the layer's own code must stand as the call: how a recomputation repeats it."""
    results: Any = None
    refusal: str | None = None
    """Why the graph cannot be used, through no fault of ours."""
    may_pass: bool = False
    """Whether the cause may have been a first call's alone, such as our own discovery of a child."""
    is_stale: bool = False
    """Whether an opaque child no longer returns what the graph was traced on."""


def compare(fused: "Fused", own_code: Run, device: torch.device, *call: Any) -> Trial:
    generators = Generators({device, *fused.traits.draws_on})
    before, undo = generators.states(), cache.snapshot(cache.find(*call[2:]))
    has_effects = fused.captured.changes_objects or bool(fused.traits.written)
    got, failure = [], None
    try:
        with _apart(keeps_activations=False), _without_cudnn(() if has_effects else call[2:]), comparing():
            got = _outputs(fused, call) if has_effects else tree_leaves(fused.run(*call))
    except (cache.Unfit, calls.FallbackError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # If the call is at fault, the layer's own code says so.
        failure = f"it raised {type(error).__name__}: {error}"
    finally:
        after = generators.states()
        generators.rewind(before)
        undo()

    # Our random ops, where they are enabled, draw other numbers than PyTorch's.
    own_code = own_code if has_effects else functools.partial(_run_apart, own_code, after == before)
    try:
        with _noting_variables(fused.variables):
            results = own_code(*call)
    except torch.OutOfMemoryError:
        if has_effects or failure:
            raise
        fault = None  # Only the fused layer fits, so there is nothing for it to differ from.
    else:
        with _apart(keeps_activations=False), calls.suspended():
            is_rough = fused.traits.has_half_floats or uses_tf32()
            fault = failure or difference(got, tree_leaves(results), is_rough, not has_effects)
        if not fault and generators.states() != after:
            fault = "it draws other random numbers"
        if fault or has_effects:
            return Trial(fault, own_code, results)
    generators.rewind(before)
    undo()
    return Trial()


def compare_on_tape(
    fused: "Fused", own_code: Callable[..., Any], arguments: Any, device: torch.device, *call: Any
) -> Trial:
    """With opaque children the layer's own code runs first, and the graph gets their results from its tape.

    So each hook runs once. `own_code` takes a tape and the call, and `arguments` are what the guards read.
    """
    original, module, args, kwargs = call
    generators, real = Generators({device, *fused.traits.draws_on}), cache.find(args, kwargs)
    before, inputs = generators.states(), fused.captured.inputs_for(*call)
    if fused.updates_cache:
        empty = cache.copy_of(real)
        args = tuple(empty if x is real is not None else x for x in args)
        kwargs = {name: empty if x is real is not None else x for name, x in kwargs.items()}
    with _noting_variables(fused.variables), _without_cudnn(call[2:]):
        results = own_code(tape := Tape(module, fused.children, generators), *call)
    after = generators.states()
    fused.generators = generators if after != before else None

    def again(*same: Any) -> Any:
        with _without_cudnn(same[2:]):
            return own_code(Tape(same[1], fused.children), *same)

    verdict = functools.partial(Trial, stands=again, results=results)
    if tape.overwrites:
        return verdict(refusal=nodes.why_overwritten(tape.overwrites))
    if not _reads_the_same(fused, arguments, inputs, call):
        reason = f"its {fused.children[0].name} or another child changes what the layer reads"
        return verdict(refusal=reason, may_pass=True)
    tape.rewind(strictly=True)
    try:
        with _apart(keeps_activations=False), _without_cudnn(call[2:]), comparing():
            got = tree_leaves(fused.run_taped(tape, original, module, args, kwargs))
            with calls.suspended():
                got, wanted = [got, [x for x, _ in tape.repeated]], [results, [x for _, x in tape.repeated]]
                is_rough = fused.traits.has_half_floats or uses_tf32()
                fault = difference(tree_leaves(got), tree_leaves(wanted), is_rough, True)
        if not fault and generators.states() != after:
            fault = "it draws other random numbers"
    except nodes.Unexpected as reason:
        return verdict(refusal=str(reason), is_stale=True)
    except cache.Unfit:
        return verdict(refusal=cache.UNFIT)
    except (calls.FallbackError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        fault = f"it raised {type(error).__name__}: {error}"
    finally:
        generators.rewind(after)
    return verdict(fault or ("it skips a call of a child" if tape.has_skipped_calls() else None))


def compare_fp8(in_fp8: Callable[..., Any], as_it_is: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Within a graph's first call. FP8's rounding would hide a fault in the rest of the graph, and the
    residual would hide one of FP8's. So each such site is compared by itself, and the graph goes on with
    its unquantised results.
    """
    generators = Generators({inputs[0].device})
    with generators.rewound_to(generators.states()):
        got = in_fp8(*inputs)
    wanted = as_it_is(*inputs)
    if got is not None and wanted is not None:
        pairs = zip(*(x.results if type(x) is Unfused else x for x in (got, wanted)), strict=False)
        with calls.suspended():
            # FP8 makes NaN of a whole row that has an infinity.
            is_near = all(
                x is None or _agree(x.where(y.isfinite(), y.to(x.dtype)), y.to(x.dtype), _FP8)
                for x, y in pairs
            )
        if not is_near:
            raise ArithmeticError("an FP8 matmul is further from the unquantised one than rounding explains")
    return wanted


@contextlib.contextmanager
def comparing() -> Iterator[None]:
    """Meanwhile FP8 sites go through `compare_fp8`."""
    before, thread.is_comparing = thread.is_comparing, True
    try:
        yield
    finally:
        thread.is_comparing = before


def _reads_the_same(fused: "Fused", arguments: Any, inputs: Sequence[Any], call: Sequence[Any]) -> bool:
    """A graph reads the layer's state before it calls a child, and the layer's own code may read it after."""
    with disable_dispatch_modes():
        if not fused.captured.accepts(arguments):
            return False
        pairs = zip(inputs, fused.captured.inputs_for(*call), strict=True)
        return all(x is y or (not isinstance(x, Tensor) and x == y) for x, y in pairs)


@contextlib.contextmanager
def _apart(keeps_activations: bool) -> Iterator[None]:
    """No checkpoint, dispatch mode or count sees what runs meanwhile."""
    pack: Any = Tensor.detach if keeps_activations else lambda x: None
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with disable_dispatch_modes(), stats.uncounted(), saved_tensors_hooks(pack, lambda x: x):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


@contextlib.contextmanager
def _without_cudnn(arguments: Any) -> Iterator[None]:
    """If there is a mask. A row that sees no key gets zeros from us and from PyTorch's other attention."""
    is_masked = any(isinstance(x, Tensor) and x.dtype == torch.bool for x in tree_leaves(arguments))
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(
        was_enabled and not (is_masked and torch.backends.cuda.math_sdp_enabled())
    )
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _run_apart(own_code: Run, on_pytorch: bool, forward: Any, module: Any, args: Any, kwargs: Any) -> Any:
    def plain(x: Any) -> Any:
        return x.plain_for_now() if type(x) is LazyMask else x

    scope = calls.suspended() if on_pytorch else contextlib.nullcontext()
    with _apart(keeps_activations=True), _without_cudnn((args, kwargs)), scope:
        return own_code(
            forward, module, tuple(map(plain, args)), {name: plain(x) for name, x in kwargs.items()}
        )


@contextlib.contextmanager
def _noting_variables(variables: dict[str, str | None]) -> Iterator[None]:
    """Those of the environment that this thread's model code reads. Dynamo takes them for constants."""
    thread, read = threading.get_ident(), type(os.environ).__getitem__

    def noting(environment: Any, name: str) -> Any:
        homes = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        reader = next((x for x in homes if x not in ("os", "collections.abc", "_collections_abc")), "")
        is_noted = threading.get_ident() == thread and not is_within(reader, ("torch", "triton", "flag_gems"))
        noted = variables if is_noted and environment is os.environ else {}
        noted[name] = None
        noted[name] = read(environment, name)
        return noted[name]

    vars(noting)["unnoted"] = read
    with mock.patch.object(type(os.environ), "__getitem__", noting):
        yield


def not_noting() -> contextlib.AbstractContextManager[Any]:
    """For an opaque child, which reads the environment at every call, and may be traced by itself."""
    read = getattr(type(os.environ).__getitem__, "unnoted", None)
    return mock.patch.object(type(os.environ), "__getitem__", read) if read else contextlib.nullcontext()


def _outputs(fused: "Fused", call: Sequence[Any]) -> list[Any]:
    """Of the bare graph, on copies of what it overwrites; and its inputs, which the layer may return."""
    inputs = list(fused.captured.inputs_for(*call))
    for place in fused.traits.written:
        inputs[place] = inputs[place].clone()
    with cache.using(cache.find(*call[2:])):
        return tree_leaves([fused.captured.graph(*inputs), inputs, call[2:]])


class Generators:
    def __init__(self, devices: set[torch.device]) -> None:
        self._devices = list(devices)

    def states(self) -> list[bytes]:
        if not self._devices:
            return []
        with disable_dispatch_modes(), calls.suspended():
            return [self._ask(x, "get_rng_state").numpy().tobytes() for x in self._devices]

    def rewind(self, states: list[bytes]) -> None:
        for device, state, now in zip(self._devices, states, self.states(), strict=True):
            if state != now:
                self._ask(device, "set_rng_state", torch.frombuffer(bytearray(state), dtype=torch.uint8))

    @contextlib.contextmanager
    def rewound_to(self, states: list[bytes]) -> Iterator[None]:
        now = self.states()
        self.rewind(states)
        try:
            yield
        finally:
            self.rewind(now)

    @staticmethod
    def _ask(device: torch.device, name: str, *args: Any) -> Any:
        if device.type == "cpu":
            return getattr(torch, name)(*args)
        return getattr(torch.get_device_module(device), name)(*args, device)


def difference(
    got: list[Any], wanted: list[Any], is_rough: bool, is_in_order: bool, is_fp8: bool = False
) -> str | None:
    """Out of order, each tensor that is wanted must be among those that we got."""
    if is_in_order and len(got) != len(wanted):
        return f"it returns {len(got)} values, not {len(wanted)}"
    tolerance = _FP8 if is_fp8 else _ROUGH if is_rough else _FINE
    for place, value in enumerate(wanted):
        candidates = got[place : place + 1] if is_in_order else got
        if (is_in_order or isinstance(value, Tensor)) and not any(
            _agree(x, value, tolerance) for x in candidates
        ):
            return f"its result {place} differs"
    return None


def _agree(got: Any, wanted: Any, tolerance: tuple[float, float]) -> bool:
    if not isinstance(wanted, Tensor) or not isinstance(got, Tensor):
        return got == wanted if isinstance(wanted, int | float | str) else type(got) is type(wanted)
    if any(getattr(got, x) != getattr(wanted, x) for x in ("shape", "dtype", "device", "requires_grad")):
        return False
    # Indices follow the order of values that a half type barely tells apart.
    is_ranking = tolerance != _FINE and not (wanted.is_floating_point() or wanted.is_complex())
    if got is wanted or is_ranking or wanted.is_meta or wanted.layout != torch.strided or not wanted.numel():
        return True
    error, share = tolerance
    step, wide = wanted.numel() // _MOST_COMPARED | 1, torch.promote_types(wanted.dtype, torch.float32)
    got, wanted = (x.detach().flatten()[::step].to(wide) for x in (got, wanted))
    sizes = wanted.abs().nan_to_num(0, 0)
    is_near = (got - wanted).abs() <= error * (sizes + sizes.mean())
    is_off = ~(is_near | (got == wanted) | (got.isnan() & wanted.isnan()))
    return bool(is_off.sum() <= share * is_off.numel())
