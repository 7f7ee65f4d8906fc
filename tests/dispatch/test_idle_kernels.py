"""After `use_gems`, kernels stay registered for the next block, and a script cannot tell."""

import sys
import traceback
import warnings

import pytest
import torch

import flag_gems
from flag_gems.backends import active_backend
from flag_gems.dispatch import aten
from flag_gems.dispatch.cpp import extension
from tests.harness import Tensors

KEY = active_backend().dispatch_key
X = Tensors()(4, 4)


def table(name="mm"):
    return [line for line in torch._C._dispatch_dump(f"aten::{name}").splitlines() if line.startswith(KEY)]


def multiply_in_a_block():
    flag_gems.reset_stats()
    with flag_gems.use_gems(policy="triton"):
        product = X @ X
    assert flag_gems.stats()["mm"].triton == 1
    return product


@pytest.fixture(autouse=True)
def nothing_is_registered():
    flag_gems.disable()


def test_a_second_block_registers_only_the_composites(monkeypatch):
    composite = table("rms_norm")
    multiply_in_a_block()
    assert table("rms_norm") == composite
    idle, registered, register = table(), [], aten.Override.register
    monkeypatch.setattr(aten.Override, "register", lambda x: (registered.append(x._overload), register(x)))
    multiply_in_a_block()
    assert set(registered) <= {"rms_norm", "scaled_dot_product_attention"} and table() == idle


def test_calls_outside_are_pytorchs_and_soon_cost_nothing():
    stock, wanted = table(), X @ X
    multiply_in_a_block()
    assert all(torch.equal(X @ X, wanted) for _ in range(20))
    assert (flag_gems.stats()["mm"].triton, flag_gems.stats()["mm"].native) == (1, 0)
    assert extension.is_asked_for() or table() == stock  # The C++ layer's costs too little to remove.
    multiply_in_a_block()
    flag_gems.disable()
    assert table() == stock


@pytest.mark.skipif(extension.is_asked_for(), reason="the C++ layer's kernels stay")
def test_no_kernel_is_removed_while_it_runs(monkeypatch):
    multiply_in_a_block()
    stacks, remove = [], aten.Override.remove

    def noted(override):
        stacks.append([frame.name for frame in traceback.extract_stack()])
        remove(override)

    monkeypatch.setattr(aten.Override, "remove", noted)
    for _ in range(20):
        torch.mm(X, X)
    assert stacks and not any("kernel" in stack for stack in stacks) and sys.getprofile() is None


def test_a_profiler_keeps_its_place():
    multiply_in_a_block()
    sys.setprofile(profiler := lambda *event: None)
    try:
        for _ in range(20):
            torch.mm(X, X)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def counting_override(calls):
    """Another library's kernel, which hands its calls to whichever it replaced."""
    library, previous = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::mm", KEY)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(
            "mm", lambda *args: (calls.append(1), previous.call_boxed(*args))[1], KEY, with_keyset=True
        )
    return library


def test_another_librarys_kernel_underneath_may_go():
    wanted, library = X @ X, counting_override([])
    multiply_in_a_block()
    library._destroy()
    assert torch.equal(X @ X, wanted)
    multiply_in_a_block()


def test_another_librarys_kernel_may_come_on_top():
    wanted, calls, stock = X @ X, [], table()
    multiply_in_a_block()
    library = counting_override(calls)
    try:
        for _ in range(2):
            assert all(torch.equal(X @ X, wanted) for _ in range(20))
            multiply_in_a_block()
        assert len(calls) == 40
    finally:
        library._destroy()
    flag_gems.disable()
    assert table() == stock
