"""`policy="auto"` as it acts on a GPU, from plans alone."""

import dataclasses
import types

import pytest
import torch

import flag_gems
from flag_gems.backends import active_backend, named_target
from flag_gems.dispatch import activation
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.engine import Engine, Refusal
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.runtime.specs import TensorSpec
from tests.harness import Tensors


def auto_reason(name, *args):
    engine = Engine(InterpreterExecutor(named_target("sm_90")), "cpu")
    args = [TensorSpec.dense(arg, torch.bfloat16) if isinstance(arg, tuple) else arg for arg in args]
    verdict = engine.plan(OPS[name], args, {}, torch.device("cpu"), weighs_speed=True)
    return verdict.reason if isinstance(verdict, Refusal) else None


def test_only_calls_that_hide_the_launch_are_taken():
    assert auto_reason("mm", (4096, 4096), (4096, 4096)) is None
    assert auto_reason("mm", (256, 256), (256, 256)) == "too small to hide the launch"


def test_decoding_on_a_long_cache_is_ours_if_splitting_the_keys_fills_the_chip():
    cache = (1, 8, 65536, 128)
    options = (None, 0.0, False, 0.1, "input")
    assert auto_reason("attention", (1, 32, 1, 128), cache, cache, *options) is None
    one_head = (1, 1, 2**20, 128)
    assert auto_reason("attention", (1, 8, 1, 128), one_head, one_head, *options) is None
    too_short_to_split = (1, 1, 4096, 128)
    assert auto_reason("attention", (1, 8, 1, 128), too_short_to_split, too_short_to_split, *options)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    backend = types.SimpleNamespace(
        dispatch_key=active_backend().dispatch_key, interpreted=False, light_ops=False
    )
    monkeypatch.setattr(activation, "active_backend", lambda: backend)


@pytest.mark.parametrize(
    ("options", "on_triton"),
    [
        ({}, 0),
        ({"strict": True, "policy": "auto"}, 0),
        ({"policy": "triton"}, 1),
        ({"strict": True}, 1),
        ({"include": ["mm"]}, 1),
    ],
    ids=str,
)
def test_what_decides_whether_a_small_call_is_taken(as_on_a_gpu, options, on_triton):
    x = Tensors()(4, 4)
    with flag_gems.use_gems(**options):
        x @ x
    assert (flag_gems.stats()["mm"].triton, flag_gems.stats()["mm"].native) == (on_triton, 1 - on_triton)


def test_a_light_op_is_left_unregistered(as_on_a_gpu, monkeypatch):
    monkeypatch.setenv("USE_C_EXTENSION", "0")  # The C++ layer registers them.
    monkeypatch.setitem(OPS, "bmm", dataclasses.replace(OPS["bmm"], heavy=False))
    for policy, registered in (("auto", False), ("triton", True)):
        with flag_gems.use_gems(policy=policy):
            assert ("bmm" in flag_gems.all_registered_ops()) == registered


def test_a_plainly_small_call_is_not_even_planned(monkeypatch):
    engine, x = Engine(InterpreterExecutor(named_target("sm_90")), "cpu"), torch.empty(64, 64)
    monkeypatch.setattr(engine, "plan", None)
    assert engine.look_up(OPS["mm"], (x, x), {}, weighs_speed=True)[0] == Refusal(
        "too small to hide the launch", True
    )


def is_planned(monkeypatch, name, *args):
    engine, planned = Engine(InterpreterExecutor(named_target("sm_90")), "cpu"), []
    monkeypatch.setattr(engine, "plan", lambda *call, **options: planned.append(call) or Refusal("planned"))
    engine.look_up(OPS[name], args, {}, weighs_speed=True)
    return bool(planned)


@pytest.mark.parametrize(("queries", "keys", "planned"), [(1, 2**8, False), (1, 2**15, True)])
def test_a_decoding_step_is_planned_only_on_a_cache_that_repays_it(monkeypatch, queries, keys, planned):
    q, k = (torch.empty(1, 8, length, 64, dtype=torch.bfloat16) for length in (queries, keys))
    assert is_planned(monkeypatch, "attention", q, k, k, None, 0.0, False, 1.0, "input") == planned


@pytest.mark.parametrize(("elements", "planned"), [(2**22, False), (2**25, True)])
def test_a_growing_cache_is_joined_without_planning_while_it_is_small(monkeypatch, elements, planned):
    assert is_planned(monkeypatch, "cat", [torch.empty(elements), torch.empty(64)]) == planned
