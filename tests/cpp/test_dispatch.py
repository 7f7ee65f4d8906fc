"""Calls that the C++ layer has seen before behave as under Python dispatch."""

import concurrent.futures
import dataclasses
import io
import os
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import flag_gems
from flag_gems.backends import active_backend
from flag_gems.dispatch import activation
from flag_gems.dispatch.cpp import extension
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.engine import Engine, current_engine, using_engine
from flag_gems.runtime.registry import Provider
from flag_gems.toolkit import doctor
from tests.cpp.profiling import our_python_calls
from tests.harness import DEVICE, MODEL_OPS, Tensors, assert_accurate, exact, interpreter_only, with_gradients


@pytest.fixture(autouse=True)
def _new_caches(built):
    with using_engine(Engine(current_engine().executor, DEVICE)):
        yield


def scaled(t):
    return float(t(1).abs()) + 2


# Each draws new tensors, and new run-time scalars where it has any.
CALLS = {
    "mm": lambda t: torch.mm(t(9, 16), t(8, 16).T),
    "bmm": lambda t: torch.bmm(t(2, 9, 16), t(2, 16, 8), out=t(0)),
    "addmm": lambda t: torch.addmm(t(8), t(9, 16), t(16, 8), alpha=scaled(t), beta=-scaled(t)),
    "rms_norm": lambda t: F.rms_norm(t(3, 32), (32,), t(32), 0.25),
    "attention": lambda t: F.scaled_dot_product_attention(t(1, 2, 5, 16), t(1, 2, 7, 16), t(1, 2, 7, 16)),
    "rope": lambda t: torch.ops.flag_gems.rope(
        t(1, 4, 2, 16), t(1, 4, 1, 16), t(4, 8), t(4, 8), None, False, False, torch.float32
    ),
    "rms_norm_backward": lambda t: torch.ops.flag_gems.rms_norm_backward(
        t(3, 32), None, t(3, 32), None, t(3), 1, False
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_skips_python_dispatch_and_gives_its_results(name, monkeypatch):
    flag_gems.only_enable(include=MODEL_OPS, strict=True)
    CALLS[name](Tensors(seed=0))
    with our_python_calls() as entered:
        got = CALLS[name](Tensors(seed=1))
    assert "prepare" not in entered
    assert flag_gems.stats()[name].triton == 2

    monkeypatch.setenv("USE_C_EXTENSION", "0")
    flag_gems.only_enable(include=MODEL_OPS, strict=True)
    with our_python_calls() as entered:
        wanted = CALLS[name](Tensors(seed=1))
    assert "prepare" in entered
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_stride=True)


def test_the_planner_is_asked_once_for_each_kind_of_call():
    asked, providers = [], OPS["mm"].providers
    planner = providers[-1].planner
    providers.insert(0, Provider("counting", lambda *args: asked.append(args[1].shape) or planner(*args)))
    try:
        for rows in (4, 5, 4, 5, 4):
            with flag_gems.use_gems(strict=True):
                torch.mm(Tensors()(rows, 8), Tensors()(8, 8))
    finally:
        del providers[0]
    assert asked == [(4, 8), (5, 8)]


def test_a_cached_decline_runs_no_python_and_is_counted_with_its_reason():
    a = Tensors(torch.complex64)(4, 8)
    wanted = a @ a.T, F.rms_norm(a, (8,))
    flag_gems.only_enable(include=["mm", "rms_norm"])
    a @ a.T, F.rms_norm(a, (8,))
    flag_gems.reset_stats()
    with our_python_calls() as entered:
        got = a @ a.T, F.rms_norm(a, (8,))
    assert not entered
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    reasons = {name: record.reasons for name, record in flag_gems.stats().items()}
    assert reasons == dict.fromkeys(("mm", "rms_norm"), {"no kernel for complex64": 1})  # noqa: RUF024


def test_invalid_input_gets_pytorchs_own_error_every_time():
    flag_gems.enable(policy="triton")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            torch.mm(Tensors()(4, 8), Tensors()(4, 8))
    assert flag_gems.stats()["mm"].native == 2


def test_arguments_with_no_key_reach_python_dispatch():
    a = Tensors(torch.complex64)(4, 4)
    wanted = torch.addmm(a, a, a, alpha=2j)
    flag_gems.enable(policy="triton")
    assert torch.equal(torch.addmm(a, a, a, alpha=2j), wanted)
    assert flag_gems.stats()["addmm"].native == 1


def test_strict_raises_for_a_decline_that_is_already_cached():
    a = Tensors(torch.complex64)(4, 4)
    flag_gems.enable(policy="triton")
    a @ a
    flag_gems.enable(strict=True)
    with pytest.raises(flag_gems.FallbackError, match="no kernel for complex64"):
        a @ a


@interpreter_only
def test_an_error_from_a_replayed_kernel_keeps_its_type():
    t = Tensors()

    def rotate(position):
        positions = torch.tensor([[position]])
        torch.ops.flag_gems.rope(
            t(1, 1, 1, 8), t(1, 1, 1, 8), t(4, 4), t(4, 4), positions, False, False, t.dtype
        )

    flag_gems.enable(strict=True)
    rotate(3)
    with pytest.raises(IndexError):
        rotate(4)


@pytest.mark.parametrize(("once", "lines"), [(False, 3), (True, 1)])
def test_replays_are_logged(once, lines, tmp_path):
    a = Tensors()(4, 4)
    flag_gems.enable(strict=True)
    a @ a
    with flag_gems.use_gems(strict=True, record=True, once=once, path=tmp_path / "log"):
        a @ a, a @ a, a @ a
    assert (tmp_path / "log").read_text().count("GEMS MM") == lines
    assert flag_gems.stats()["mm"].triton == 4


def test_selections_and_disable_hold_for_cached_calls():
    def tables():
        names = ("aten::mm", "aten::rms_norm", "flag_gems::rope")
        return [torch._C._dispatch_dump_table(name) for name in names]

    before, a = tables(), Tensors()(4, 4)
    flag_gems.enable(strict=True)
    assert all("registration.cpp" in table for table in tables())
    a @ a
    with flag_gems.use_gems(exclude=["mm"], strict=True):
        a @ a
    a @ a
    flag_gems.disable()
    a @ a
    assert flag_gems.stats()["mm"].triton == 2
    assert tables() == before


def test_light_ops_are_registered_even_where_python_dispatch_leaves_them(monkeypatch):
    as_on_nvidia = types.SimpleNamespace(
        dispatch_key=active_backend().dispatch_key, interpreted=False, light_ops=False
    )
    monkeypatch.setattr(activation, "active_backend", lambda: as_on_nvidia)
    monkeypatch.setitem(OPS, "bmm", dataclasses.replace(OPS["bmm"], heavy=False))
    flag_gems.enable(policy="auto")
    assert "bmm" in flag_gems.all_registered_ops()


def test_report_and_the_doctor_name_the_layer():
    text = io.StringIO()
    flag_gems.enable()
    flag_gems.report(text)
    assert "Dispatch: C++, launching through" in text.getvalue()
    assert doctor._dispatch().detail.startswith("C++, launching through")


def test_an_out_that_overlaps_an_operand_does_not_replay_the_plan_of_one_that_does_not():
    flag_gems.enable(policy="triton")
    memory, b = Tensors()(12, 4), Tensors()(4, 4)
    for start in (4, 2, 4):
        torch.mm(memory[:4], b, out=memory[start : start + 4])
    record = flag_gems.stats()["mm"]
    assert (record.triton, record.reasons) == (2, {"a written tensor overlaps another argument": 1})


def test_torchs_settings_are_part_of_the_key():
    a, count = Tensors()(4, 4), extension.native().verdict_count
    flag_gems.only_enable(include=["mm"], strict=True)
    a @ a
    for change, changed, usual in (
        (torch.set_float32_matmul_precision, "high", "highest"),
        (torch._C._set_deterministic_algorithms, True, False),
        (torch.set_default_dtype, torch.float64, torch.float32),
    ):
        before = count()
        change(changed)
        try:
            a @ a
        finally:
            change(usual)
        assert count() == before + 1


def test_dropout_follows_the_generator_on_replay():
    q = Tensors()(1, 1, 8, 16)
    flag_gems.enable(strict=True)
    results = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        results.append(F.scaled_dot_product_attention(q, q, q, dropout_p=0.5))
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def test_a_composite_first_seen_with_one_tensor_thrice_tells_three_apart():
    t = Tensors()
    q, k, v = (t(1, 1, 8, 16) for _ in range(3))
    wanted = F.scaled_dot_product_attention(*exact(q, k, v))
    flag_gems.enable(strict=True)
    F.scaled_dot_product_attention(q, q, q)
    assert_accurate(F.scaled_dot_product_attention(q, k, v), wanted, roundings=2)


def test_a_composite_first_seen_without_gradients_still_gives_them():
    def norm(x, weight):
        return F.rms_norm(x, (32,), weight, 1e-5)

    x, weight = Tensors()(3, 32, grad=True), Tensors(seed=1)(32, grad=True)
    wanted = with_gradients(norm, *exact(x, weight))
    flag_gems.enable(policy="triton")
    norm(x.detach(), weight.detach())
    with torch.no_grad():
        norm(x, weight)
    for _ in range(2):
        for got, exactly in zip(with_gradients(norm, x, weight), wanted, strict=True):
            assert_accurate(got, exactly)
    assert flag_gems.stats()["rms_norm_backward"].triton == 2
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        assert forward_ad.unpack_dual(norm(dual, weight.detach())).tangent is not None


def test_a_cached_composite_still_shows_to_a_dispatch_mode_and_obeys_sdpa_kernel():
    q, seen = Tensors()(1, 1, 8, 16), []

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, subclasses, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    flag_gems.enable(policy="triton")
    F.scaled_dot_product_attention(q, q, q)
    with Watching():
        F.scaled_dot_product_attention(q, q, q)
    assert torch.ops.flag_gems.attention.default in seen
    with sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(q, q, q)
    assert flag_gems.stats()["attention"].native == 1


def test_the_cache_is_bounded():
    empty = Tensors(torch.complex64)(0, 1)
    flag_gems.enable(policy="triton")
    for columns in range(8300):
        torch.mm(empty, empty.new_empty(1, columns))
    assert extension.native().verdict_count() == 8192


def test_threads_share_plans_and_lose_no_counts():
    def multiply(seed):
        a = Tensors(seed=seed)(4 + seed % 3, 8)
        return a, a @ a.T

    flag_gems.enable(strict=True)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(multiply, range(24)))
    flag_gems.disable()
    for a, product in results:
        assert_accurate(product, torch.mm(*exact(a, a.T)))
    assert flag_gems.stats()["mm"].triton == 24


_FORKS_AND_EXITS = """
import os, threading, torch, flag_gems
torch.set_num_threads(1)
flag_gems.enable(policy="triton")
ours, theirs = torch.ones(4, 4), torch.ones(4, 4, dtype=torch.complex64)
ours @ ours, theirs @ theirs
stop = threading.Event()

def keep_calling():
    while not stop.is_set():
        theirs @ theirs

thread = threading.Thread(target=keep_calling)
thread.start()
for rows in range(1, 9):
    if (child := os.fork()) == 0:
        os._exit(int((ours @ ours).sum() != 64 or (ours.new_ones(rows, 4) @ ours).sum() != 16 * rows))
    assert os.waitpid(child, 0)[1] == 0
stop.set()
thread.join()
"""


@interpreter_only
def test_a_process_forks_during_calls_and_exits_while_enabled():
    done = subprocess.run([sys.executable, "-c", _FORKS_AND_EXITS], env=os.environ, timeout=120)
    assert done.returncode == 0
