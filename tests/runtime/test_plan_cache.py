"""What a plan can hold, and what does and does not miss its cache."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from flag_gems.ops.gemm.ops import mm_op
from flag_gems.runtime import calls, engine
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import Decline, require
from flag_gems.runtime.registry import OPS, Provider
from flag_gems.runtime.specs import TensorSpec
from tests.harness import DEVICE, Tensors, running_as


@triton.jit
def scale(x, out, factor, count, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(x + places, places < count) * factor, places < count)


@pytest.fixture
def planned():
    return []


@pytest.fixture
def scale_all(planned):
    @declare("scale_all", runtime_scalars=("factors",), reference=lambda *args: "reference")
    def op(ctx, tensors, factors, note=None):
        planned.append((tensors, factors))
        require(note != "decline", "asked to")
        outs = tuple(ctx.empty(x.shape, x.dtype) for x in tensors)
        for x, out, factor in zip(tensors, outs, factors, strict=True):
            if isinstance(factor, TensorSpec):  # Where the device is the CPU too, nothing marks it.
                factor = replace(factor, on_host=True)
            ctx.launch(scale, 1, x=x, out=out, factor=ctx.scalar(factor), count=x.numel, BLOCK=16)
        return outs

    del OPS[op.name]
    with running_as(strict=False):
        yield op


def test_lists_and_changing_scalars_share_one_plan(scale_all, planned):
    r = Tensors()
    for factors in ([0.5, -2.0], [1e-9, -3.0]):
        tensors = [r(3), r(5)]
        results = calls.run(scale_all, tensors, factors)
        assert all(torch.equal(y, x * f) for x, y, f in zip(tensors, results, factors, strict=True))
    assert len(planned) == 1


def test_a_tensor_passed_twice_has_two_slots(scale_all, planned):
    x, y = Tensors()(2, 4)
    calls.run(scale_all, [x, x], [2.0, 2.0])
    assert torch.equal(calls.run(scale_all, [x, y], [2.0, 2.0])[1], 2 * y)
    assert len(planned) == 1


def test_a_scalar_on_the_host_is_read_at_each_call(scale_all, planned):
    x = Tensors()(4)
    for value in (2.0, 3.0):
        assert torch.equal(calls.run(scale_all, [x], [torch.tensor(value)])[0], x * value)
    assert len(planned) == 1


@pytest.mark.parametrize("values", [(True, 1, 1.0), (0.0, -0.0), (None, (), [0])], ids=str)
def test_values_that_hash_alike_have_their_own_plans(scale_all, planned, values):
    for value in values * 2:
        calls.run(scale_all, [Tensors()(4)], [2.0], value)
    assert len(planned) == len(values)


def test_a_scalars_type_and_its_range_are_in_the_key(scale_all, planned):
    for factor in (2, 2.0, 3.0, 1.0, 0.0, float("nan")):
        calls.run(scale_all, [Tensors()(4)], [factor])
    *ranges, (_, unknown, _) = [(f.kind, f.low, f.high) for _, (f,) in planned]
    assert ranges == [(int, 1, 127), (float, 1, 127), (float, 1, 1), (float, 0, 0)] and unknown != unknown


def test_alignment_and_torchs_settings_are_in_the_key(scale_all, planned, request):
    x = Tensors()(9)
    calls.run(scale_all, [x[:8]], [2.0]), calls.run(scale_all, [x[1:]], [2.0])
    assert [tensors[0].aligned for tensors, _ in planned] == [True, False]
    for setter, value, usual in [
        (torch.set_default_dtype, torch.float64, torch.float32),
        (torch._C._set_deterministic_algorithms, True, False),
        (torch.set_float32_matmul_precision, "high", "highest"),
    ]:
        request.addfinalizer(lambda setter=setter, usual=usual: setter(usual))
        setter(value)
        calls.run(scale_all, [x[:8]], [2.0])
    assert len(planned) == 5


def test_a_decline_is_cached_and_counted(scale_all, planned):
    for _ in range(3):
        assert calls.run(scale_all, [Tensors()(4)], [2.0], "decline") == "reference"
    assert len(planned) == 1 and scale_all.counter.reasons == {"asked to": 3}


def test_a_provider_that_declines_passes_the_call_down(scale_all, planned):
    def choosy(ctx, tensors, factors):
        ctx.empty((1,), torch.float32)
        raise Decline("not mine")

    scale_all.providers.insert(0, Provider("pack", choosy))
    x = Tensors()(4)
    assert torch.equal(calls.run(scale_all, [x], [2.0])[0], 2 * x)


def test_the_cache_is_bounded(scale_all, monkeypatch):
    monkeypatch.setattr(engine, "CAPACITY", 4)
    for size in range(1, 12):
        calls.run(scale_all, [Tensors()(size)], [2.0])
    assert len(engine.current_engine().cache) == 4


def test_overlap_is_in_the_key_of_an_op_that_writes():
    a, b, spare = Tensors()(3, 4, 4)
    with running_as():
        assert calls.prepare(mm_op, (a, b), {"out": spare})
        with pytest.raises(calls.FallbackError, match="overlaps"):
            calls.prepare(mm_op, (a, b), {"out": a})


def test_an_empty_out_is_resized_where_it_lies():
    a, storage = Tensors(torch.float16)(80, 32), torch.zeros(6500, dtype=torch.float16, device=DEVICE)
    with running_as("sm_90"):
        for start in (8, 3):  # TMA can write to the first and not to the second.
            torch.mm(a, a.T, out=storage[start:start])
            torch.testing.assert_close(storage[start : start + 6400].view(80, 80), a @ a.T)
