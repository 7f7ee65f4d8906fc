"""Ops declared outside flag_gems are replayed with no C++ written for them."""

import pytest
import torch
import triton
import triton.language as tl

import flag_gems
from flag_gems.dispatch.cpp import extension
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import OPS
from tests.cpp.profiling import our_python_calls
from tests.harness import DEVICE


@triton.jit
def scale(x, out, factor):
    tl.store(out + tl.program_id(0), tl.load(x + tl.program_id(0)) * factor)


def _scaled(ctx, x, factor, out=None):
    require(x.dtype == torch.float32 and x.strides == (1,), "not a float32 vector")
    out = out or ctx.empty(x.shape, x.dtype)
    ctx.launch(scale, x.numel, x=x, out=out, factor=ctx.scalar(factor))
    return out


def mul(ctx, x, factor):
    return _scaled(ctx, x, factor)


def mul_each(ctx, xs, factors):
    return tuple(_scaled(ctx, x, factor) for x, factor in zip(xs, factors, strict=True))


def mul_each_(ctx, xs, factor):
    for x in xs:
        _scaled(ctx, x, factor, x)


@pytest.fixture
def enable(built, monkeypatch):
    def declare_and_enable(replayed=True):
        monkeypatch.setattr(extension.build_facts(), "REPLAYS_USER_OPS", replayed)
        declare("one", aten=["mul.Tensor"], runtime_scalars=["factor"], reference=None)(mul)
        declare("each", aten=["_foreach_mul.ScalarList"], runtime_scalars=["factors"], reference=None)(
            mul_each
        )
        in_place = {"runtime_scalars": ["factor"], "writes": ["xs"]}
        declare("each_", aten=["_foreach_mul_.Scalar"], **in_place, reference=None)(mul_each_)
        flag_gems.only_enable(include=["one", "each", "each_"])

    yield declare_and_enable
    flag_gems.disable()
    for name in ("one", "each", "each_"):
        del OPS[name]


def vector(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def replayed(call, name):
    """The result of a call that must have run on Triton and skipped Python dispatch."""
    before = flag_gems.stats()[name].triton
    with our_python_calls() as entered:
        result = call()
    assert "prepare" not in entered and flag_gems.stats()[name].triton == before + 1
    return result


def test_a_number_that_aten_wraps_in_a_tensor_is_a_run_time_scalar(enable):
    enable()
    vector(1, 2) * 1.5
    assert replayed(lambda: vector(3, 4) * 2.5, "one").tolist() == [7.5, 10]


def test_a_declined_call_keeps_a_wrapped_numbers_promotion(enable):
    enable()
    for _ in range(2):
        product = vector(3, dtype=torch.int32) * 0.5
        assert (product.dtype, product.tolist()) == (torch.float32, [1.5])
    assert flag_gems.stats()["one"].native == 2


def test_lists_of_tensors_and_scalars_go_in_and_come_out(enable):
    enable()
    torch._foreach_mul([vector(1), vector(1, 1)], [0.25, -6])
    products = replayed(lambda: torch._foreach_mul([vector(2), vector(3, 4)], [0.5, -2]), "each")
    assert [product.tolist() for product in products] == [[1], [-6, -8]]


def test_a_list_is_written_in_place(enable):
    enable()
    torch._foreach_mul_([vector(1), vector(1, 1)], 0.25)
    vectors = [vector(2), vector(3, 4)]
    replayed(lambda: torch._foreach_mul_(vectors, 0.5), "each_")
    assert [x.tolist() for x in vectors] == [[1], [1.5, 2]]


def test_users_own_ops_stay_in_python_unless_the_build_takes_them(enable):
    enable(replayed=False)
    vector(1, 2) * 0.5
    with our_python_calls() as entered:
        assert (vector(3, 4) * 0.5).tolist() == [1.5, 2]
    assert "prepare" in entered and flag_gems.stats()["one"].triton == 2
