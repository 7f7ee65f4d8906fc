"""Runs ops as a chosen chip would, keeps what was launched, and compares with fp64."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

import flag_gems
from flag_gems.backends import active_backend, named_target
from flag_gems.runtime import calls, stats
from flag_gems.runtime.engine import Engine, current_engine, using_engine
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.runtime.triton_adapter.interpreter_repairs import RepairedBuilder
from flag_gems.toolkit.comparer import Rounding, difference

DEVICE = flag_gems.device
INTERPRETED = active_backend().interpreted
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
MODEL_OPS = ("mm", "bmm", "addmm", "baddbmm", "attention", "rms_norm", "rope")
"""With only these enabled, a test's own arithmetic is PyTorch's, and every launch is the tested op's."""

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
every_form = pytest.mark.parametrize("form", ["sm_90", "sm_80"], ids=["hopper", "portable"])
interpreter_only = pytest.mark.skipif(not INTERPRETED, reason="tests the interpreter backend")


class Witness:
    """An executor that notes each launch that it really makes, but for those that try a new graph."""

    def __init__(self, executor, target):
        self._executor, self._target = executor, target
        self.launches = []

    def target(self, device):
        return self._target

    def program(self, plan, device):
        program = self._executor.program(plan, device)

        def noted(slots):
            self.launches += plan.launches if stats.is_counting else ()
            return program(slots)

        return noted

    @property
    def kernels(self):
        return [launch.kernel.fn.__name__ for launch in self.launches]


def _target(form):
    if INTERPRETED:
        return named_target(form or "interpreter")
    live = current_engine().executor.target(torch.device(DEVICE, 0))
    if form is None or (form == "sm_90" and live.descriptors):
        return live
    if form == "sm_90":
        pytest.skip("this device has no TMA")
    tiles = "ampere" if live.tiles == "hopper" else live.tiles
    return dataclasses.replace(
        live, descriptors=False, tiles=tiles, has_warpgroups=False, has_tensor_memory=False
    )


@contextlib.contextmanager
def running_as(form=None, *, ops=MODEL_OPS, strict=True, limits=None, **forced):
    """Enables `ops` (None for all) with the plans of `form`, a target's name, and these variant fields.

    In the interpreter, unwritten output is NaN and a stray access raises. A GPU runs the same plans for real.
    """
    target = dataclasses.replace(_target(form), **(limits or {}))
    executor = InterpreterExecutor(target, guarded=True) if INTERPRETED else current_engine().executor
    witness = Witness(executor, target)
    enabled = flag_gems.use_gems(include=ops, policy="triton", strict=strict)
    with using_engine(Engine(witness, DEVICE, forced)), enabled:
        yield witness


class Tensors:
    """Seeded normal tensors on the device under test."""

    def __init__(self, dtype=torch.float32, seed=0):
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape, scale=1.0, grad=False, dtype=None):
        with calls.suspended():  # Our own `randn` gives other values.
            values = torch.randn(shape, generator=self.generator) * scale
            return values.to(DEVICE, dtype or self.dtype).requires_grad_(grad)


def exact(*values):
    """fp64 leaves on the CPU."""
    return [
        value.detach()
        .to("cpu", torch.float64 if value.is_floating_point() else None)
        .requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor)
        else value
        for value in values
    ]


def assert_accurate(got, wanted, *, roundings=1.0, dtype=None, terms=None):
    """The error is at most `roundings` steps of the dtype, at the scale of each element and its neighbours.

    fp32 gets eight times as many, because its sums are not wider than its results.
    """
    dtype = dtype or got.dtype
    assert got.shape == wanted.shape
    rounding = Rounding(torch.finfo(dtype).eps, roundings * (8 if dtype == torch.float32 else 1), fused=True)
    with calls.suspended():
        assert (fault := difference(got.detach().cpu(), wanted.double(), rounding, terms=terms)) is None, (
            fault
        )


def with_gradients(function, *inputs):
    """The results, then the gradient of each input that wants one, under an uneven upstream gradient."""
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    # Multiples of 1/8, which every dtype holds exactly.
    upstream = [
        (torch.arange(x.numel()) * 7 % 17 / 8 - 1).view(x.shape).to(x.device, x.dtype) for x in results
    ]
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return [*results, *(torch.autograd.grad(results, leaves, upstream) if leaves else ())]


def check(function, *inputs, reference=None, roundings=1.0, form=None, terms=None, **options):
    """Compares results and gradients under flag_gems with fp64 PyTorch's; returns what was launched.

    `terms` gives, from those, the size of what cancels in each.
    """
    wanted = with_gradients(reference or function, *exact(*inputs))
    with running_as(form, **options) as witness:
        got = with_gradients(function, *inputs)
    coarsest = max((x.dtype for x in got), key=lambda dtype: torch.finfo(dtype).eps)
    for ours, theirs, sizes in zip(got, wanted, terms(*wanted) if terms else wanted, strict=True):
        assert_accurate(ours, theirs, roundings=roundings, dtype=coarsest, terms=sizes)
    return witness


@contextlib.contextmanager
def counting_multiply_adds():
    """Gives a list that gets those of each `tl.dot` in the interpreter."""
    counts, dot = [], RepairedBuilder.create_dot

    def counted(builder, a, b, *rest):
        counts.append(a.data.size * b.data.shape[-1])
        return dot(builder, a, b, *rest)

    with mock.patch.object(RepairedBuilder, "create_dot", counted):
        yield counts
