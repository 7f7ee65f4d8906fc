"""What the device executor does with kernels that fail, with Triton's forks and with changing shapes."""

import collections
import struct
import threading
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import flag_gems
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls, compiling_ahead, device_executor
from flag_gems.runtime.engine import using_engine
from flag_gems.runtime.launch_check_kernels import echo_arguments
from flag_gems.runtime.registry import Provider
from flag_gems.runtime.triton_adapter import launchers
from flag_gems.templates.forms import form
from tests.launch.reference import empty, fresh_engine, triton_launches
from tests.launch.stand_in import answer_next_read, launch_counts, recording


@triton.jit
def does_not_compile(a):
    tl.store(a + tl.arange(0, 3), 0)


@triton.jit
def does_not_fit(a):
    """Its operands take 256 KB of shared memory."""
    rows, inner = tl.arange(0, 64), tl.arange(0, 1024)
    left, right = tl.load(a + rows[:, None] * 1024 + inner), tl.load(a + inner[:, None] * 64 + rows)
    tl.store(a + rows[:, None] * 64 + rows, tl.dot(left, right))


@pytest.mark.parametrize(
    ("kernel", "cause"), [(does_not_compile, "power of 2"), (does_not_fit, "shared memory")]
)
def test_a_kernel_that_fails_is_a_decline_with_one_warning(kernel, cause):
    providers = OPS["mm"].providers
    providers.insert(0, Provider("failing", lambda ctx, a, b: ctx.launch(kernel, 1, warps=8, a=a)))
    ours, native = launch_counts()
    try:
        flag_gems.enable(policy="triton")
        with using_engine(fresh_engine()), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            shapes = [torch.mm(empty(rows, 64), empty(64, 32)).shape for rows in (16, 16, 32)]
    finally:
        del providers[0]
    assert shapes == [(16, 32), (16, 32), (32, 32)]
    assert launch_counts() == (ours, native + 3)
    assert flag_gems.stats()["mm"].reasons == {"a kernel did not compile or fit": 3}
    assert len(caught) == 1, [str(warning.message) for warning in caught]
    (warning,) = caught
    assert kernel.fn.__name__ in str(warning.message) and cause in str(warning.message)


def run_echo(launch):
    """Does what the self-check's kernel would, from the bytes that the driver got."""
    _, number, scalar = struct.unpack("<Qif", bytes.fromhex("".join(launch.parameters[:3])))
    skipped = bytes(16)  # The kernel is given a view.
    answer_next_read(skipped + struct.pack("4f", 1, 3, number, scalar) * launch.grid[0])


@pytest.mark.parametrize("launcher", ["as stock", "muddles its arguments", "raises"])
def test_a_fork_launches_directly_only_once_the_self_check_passes(launcher, monkeypatch):
    real, checks = device_executor.direct_launch, []

    def on_this_fork(launch, *args):
        if launch.kernel is not echo_arguments:
            return real(launch, *args)

        def action(slots):
            checks.append(launcher)
            if launcher == "raises":
                raise TypeError("function takes exactly 12 arguments")
            with recording() as launches:
                real(launch, *args)(slots if launcher == "as stock" else [slots[0], 0.0])
            run_echo(*launches)

        return action

    monkeypatch.setattr(device_executor, "direct_launch", on_this_fork)
    # Triton calls this hook from its public launch alone.
    public = []
    with using_engine(fresh_engine(stock_triton=False)):
        for rows in (32, 48):
            args = (empty(rows, 64), empty(64, 32))
            calls.run(OPS["mm"], *args)
            wanted = triton_launches(OPS["mm"], args)
            with monkeypatch.context() as patch, recording() as got:
                patch.setattr(triton.knobs.runtime, "launch_enter_hook", public.append)
                calls.run(OPS["mm"], *args)
            assert got == wanted
    assert len(checks) == 1
    assert len(public) == (0 if launcher == "as stock" else 2)


def test_200_sequence_lengths_compile_a_handful_of_kernels(monkeypatch):
    compiled, real = collections.defaultdict(set), device_executor.compile_launch

    def instead_of_compiling(*, key, fn, **_):
        compiled[fn.name, phase].add(key)
        return True

    def noting_cached(launch):
        if (kernel := real(launch)) is not None:
            compiled[launch.kernel.fn.__name__, phase].add(kernel.hash)

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", instead_of_compiling)
    monkeypatch.setattr(device_executor, "compile_launch", noting_cached)
    weight, scale, table = empty(2048, 2048), empty(2048), empty(8192, 32)
    with using_engine(fresh_engine()), flag_gems.use_gems(strict=True):
        for length in range(1024, 1024 + 200 * 15, 15):
            phase = "forward"
            x = empty(2, length, 2048).requires_grad_()
            q = F.linear(F.rms_norm(x, (2048,), scale), weight).view(2, length, 32, 64)
            q, k = (x.transpose(1, 2) for x in flag_gems.apply_rotary_pos_emb(q, q, table, table))
            out = F.scaled_dot_product_attention(q, k, k, is_causal=True)
            phase = "backward"
            out.backward(torch.empty_like(out))
    assert flag_gems.stats()["attention_backward"].triton == 200
    counts = {name: len(keys) for name, keys in compiled.items()}
    assert len(counts) >= 8 and max(counts.values()) <= 8, counts


def test_both_passes_compile_side_by_side_and_show_their_progress(monkeypatch, caplog):
    started, together = [], threading.Barrier(2, timeout=20)

    def compile_slowly(launch):
        started.append(launch.kernel.fn.__name__)
        if len(started) <= 2:
            together.wait()
        time.sleep(0.2)

    monkeypatch.setattr(compiling_ahead, "warm_caches", compile_slowly)
    monkeypatch.setattr(compiling_ahead, "_met", set())
    monkeypatch.setattr(compiling_ahead, "_SECONDS_A_LINE", 0.1)
    monkeypatch.setattr(compiling_ahead, "progress", compiling_ahead.Progress())
    monkeypatch.setattr(compiling_ahead.os, "cpu_count", lambda: 2)
    q = empty(2, 32, 1024, 64).requires_grad_()
    with using_engine(fresh_engine()), flag_gems.use_gems(strict=True):
        F.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert sorted(started) == ["attention", "attention_grad_kv", "attention_grad_q"] and not together.broken
    assert "3 kernels compiled so far" in caplog.text


def test_tensor_maps_are_encoded_once_an_address_until_the_oldest_must_go(monkeypatch):
    real, encoded = launchers._expander(), []
    monkeypatch.setattr(launchers, "_expander", lambda: lambda *args: encoded.append(args) or real(*args))
    monkeypatch.setattr(launchers, "_encoded_in_order", collections.deque())
    monkeypatch.setattr(launchers, "_MOST_ENCODED", 4)
    b, out, lefts = empty(256, 128), empty(128, 128), [empty(128, 256) for _ in range(3)]
    counts, launches = [], []
    with using_engine(fresh_engine()):
        for left in (0, 1, 0, 1, 2, 0):
            encoded.clear()
            with recording() as got:
                calls.run(form(OPS["mm"], "mm.out"), lefts[left], b, out=out)
            counts.append(len(encoded))
            launches.append(got)
    assert counts[:5] == [3, 1, 0, 0, 1] and counts[5] > 0
    assert len(launchers._encoded_in_order) == 4
    assert launches[0] == launches[2] == launches[5] != launches[1] == launches[3] != launches[4]
