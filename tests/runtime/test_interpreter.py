"""Each repair to Triton's interpreter, by a kernel that would go wrong without it."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from flag_gems.runtime.triton_adapter.interpreter import interpret


def run(kernel, *inputs, dtype=None, bounds=None, is_hopper=False, **constants):
    out = torch.zeros(inputs[0].shape, dtype=dtype or inputs[0].dtype)
    arguments = dict(zip(kernel.arg_names, (out, *inputs), strict=False), **constants)
    interpret(kernel, 1, arguments, asserts=False, bounds=bounds, is_hopper=is_hopper)
    return out


@triton.jit
def arithmetic(out, x, y, N: tl.constexpr):
    a, b = tl.load(x + tl.arange(0, N)), tl.load(y + tl.arange(0, N))
    tl.store(out + tl.arange(0, N), tl.where(a < b, a + b, -a * b) * 3.0)


def test_bf16_arithmetic_is_on_values():
    a, b = torch.randn(2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(run(arithmetic, a, b, N=64), torch.where(a < b, a + b, -a * b) * 3)


@triton.jit
def convert(out, x, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)).to(out.dtype.element_ty))


def test_casts_to_bf16_round_to_nearest_even():
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 2 - 2**-9]
    x = torch.tensor([*ties, 3.4e38, -math.inf, math.nan, 1e-40])
    got = run(convert, x, dtype=torch.bfloat16, N=8)
    torch.testing.assert_close(got, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("other", [torch.float16, torch.int32, torch.float64])
def test_bf16_converts_to_and_from_other_types(other):
    x = torch.tensor([1.0, -3.0, 200.0, 0.0], dtype=torch.bfloat16)
    assert torch.equal(run(convert, x, dtype=other, N=4), x.to(other))
    assert torch.equal(run(convert, x.to(other), dtype=torch.bfloat16, N=4), x)


@triton.jit
def square(out, x, PRECISION: tl.constexpr):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + places, tl.dot(tl.load(x + places), tl.load(x + places), input_precision=PRECISION))


def test_bf16_products_are_on_values():
    assert run(square, torch.ones(16, 16).bfloat16(), dtype=torch.float32, PRECISION="ieee").eq(16).all()


def test_tf32_drops_the_low_bits_and_ieee_keeps_them():
    x = torch.eye(16) * (1 + 2**-12)
    assert torch.equal(run(square, x, PRECISION="tf32"), torch.eye(16))
    assert torch.equal(run(square, x, PRECISION="ieee"), x @ x)


@triton.jit
def repeat(out, x, times, step):
    total = tl.load(x)
    for _ in range(times):
        total += step.to(tl.float32)
    tl.store(out, total)


def test_a_loop_bound_and_a_float_arrive_at_run_time():
    assert run(repeat, torch.ones(1), times=3, step=0.5).item() == 2.5


@triton.jit
def library_calls(out, x):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(out + tl.arange(0, 4), libdevice.pow(libdevice.tanh(values), 2.0) + libdevice.erf(values))


def test_libdevice_functions_compute():
    x = torch.tensor([-2.0, 0.0, 0.5, 3.0])
    torch.testing.assert_close(run(library_calls, x), x.tanh() ** 2 + x.erf())


@triton.jit
def maxima(out, x):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(out, values.max(0))
    tl.store(out + 1, tl.maximum(tl.load(x), 5.0))
    tl.store(out + 2, tl.maximum(tl.load(x), 5.0, propagate_nan=tl.PropagateNan.ALL))
    tl.store(out + 3, tl.sum(tl.zeros((4,), tl.float32)))


def test_maxima_treat_nan_as_hardware_does():
    got = run(maxima, torch.tensor([math.nan, 1.0, 2.0, 0.0]))
    torch.testing.assert_close(got, torch.tensor([2.0, 5.0, math.nan, 0.0]), equal_nan=True)


def test_the_guard_catches_a_read_past_the_end():
    x = torch.ones(8)
    with pytest.raises(MemoryError, match="reads outside"):
        run(convert, x, N=8, bounds=[range(x.data_ptr(), x.data_ptr() + 7 * 4)])


def test_the_language_is_left_as_it_was_even_after_an_error():
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, libdevice, triton.JITFunction)
    before = [dict(vars(owner)) for owner in owners]
    run(maxima, torch.ones(4))
    with pytest.raises(ValueError, match="power of 2"):
        run(convert, torch.ones(3), N=3)
    for owner, attributes in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is value for name, value in attributes.items())
        assert isinstance(owner, type(tl)) or vars(owner).keys() == attributes.keys()


@triton.jit
def fp8_dot(out, x, y, RUN: tl.constexpr):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + places, tl.dot(tl.load(x + places), tl.load(y + places), max_num_imprecise_acc=RUN))


@pytest.mark.parametrize(
    ("is_hopper", "run_length", "wanted"),
    [(False, None, 2**14 + 63 * 1.5), (True, None, 2**14), (True, 32, 2**14 + 32 * 1.5)],
)
def test_hopper_drops_fp8_terms_that_are_14_bits_below_their_sum(is_hopper, run_length, wanted):
    x, y = torch.full((64, 64), 1.5), torch.ones(64, 64)
    x[:, 0] = y[0] = 128
    x[1] *= -1
    x[2, 5] = torch.nan
    operands = (each.to(torch.float8_e4m3fn) for each in (x, y))
    got = run(fp8_dot, *operands, dtype=torch.float32, is_hopper=is_hopper, RUN=run_length)
    assert (got[0] == wanted).all() and (got[1] == -wanted).all() and got[2].isnan().all()
