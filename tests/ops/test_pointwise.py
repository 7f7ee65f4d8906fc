import math
import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.ops.layout import cat_ops
from flag_gems.runtime import calls
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.specs import EDGES
from tests.differential import checked_against_pytorch
from tests.harness import DEVICE, INTERPRETED, Tensors, interpreter_only, running_as

ALL = [
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 1e-4, -7.0, 30.0, -100.0, 6e4, math.inf, -math.inf, math.nan]

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor isnan log log10 log1p log2
logical_not neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"""
BINARY = """add atan2 div eq floor_divide fmod ge gt le logical_and logical_or logical_xor lt maximum minimum
mul ne pow remainder sub"""


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(DEVICE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_special_values(dtype):
    x = tensor(SPECIAL, dtype)
    finite = x[:-3]
    with checked_against_pytorch():
        for name in UNARY.split():
            getattr(torch, name)(x)
        for name in BINARY.split():
            getattr(torch, name)(x[:, None], x)
        for exponent in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 2.5):
            finite**exponent
        x.clamp(x[:, None], x[:, None, None])
        F.silu(finite), F.gelu(finite), F.gelu(finite, approximate="tanh"), F.softplus(x), F.elu(x)


def steps_apart(got, wanted):
    rounded = wanted.float().abs()
    return ((got.cpu() - wanted).abs() / (rounded.nextafter(rounded + math.inf) - rounded)).max()


def test_our_own_polynomials_hold_over_all_of_fp32():
    """Only a GPU has the quotient and the root that are up to two steps off."""
    generator = torch.Generator().manual_seed(0)
    anywhere = torch.randint(0x7F800000, (2, 2**16), generator=generator).int().view(torch.float32)
    near_one = torch.rand(2, 2**16, generator=generator) * 3
    y, x = torch.cat([anywhere, -anywhere, near_one, -near_one], 1)
    x = x.roll(2**15)
    with running_as(ops=["asinh", "atan2"]) as ran:
        got = torch.asinh(y.to(DEVICE)), torch.atan2(y.to(DEVICE), x.to(DEVICE))
    assert ran.kernels == ["map_asinh", "map_atan2"]
    most = 3 if INTERPRETED else 6
    assert steps_apart(got[0], y.double().asinh()) <= most
    assert steps_apart(got[1], y.double().atan2(x.double())) <= most


def test_the_sign_of_zero_is_kept():
    x = tensor([0.0, -0.0, -0.3, 0.3])
    functions = (torch.neg, torch.round, torch.trunc, torch.ceil, torch.abs, torch.asinh, lambda x: x // -5)
    wanted = [function(x).signbit() for function in functions]
    with running_as(ops=None):
        got = [function(x) for function in functions]
    assert [y.signbit().tolist() for y in got] == [y.tolist() for y in wanted]


def test_integers_are_exact_and_divide_as_python_does():
    big, a, b = (
        tensor([2**60 + 1, 2**60 + 2, -(2**60)]),
        tensor([7, -7, 7, -7, 0]),
        tensor([2, 2, -2, -2, -3]),
    )
    small = tensor([0, 1, 200, 255], torch.uint8)
    with checked_against_pytorch():
        big + 1, big == 2**60 + 1, big // 3, big.abs(), big.clamp(max=2**60 + 1), big % 1000
        a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a ** b.abs(), a.sign() ** b, a**5
        ~small, -small, small + 100, small // 7, small.float(), small > 199


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_quotient_is_rounded_before_it_is_truncated(dtype):
    x, y = torch.rand(2, 2**15, generator=torch.Generator().manual_seed(0)).add(0.1).to(DEVICE, dtype)
    pairs = [(x, y), (0.9, y), (x, 0.013), (x, torch.tensor(0.013))]
    wanted = [torch.div(*pair, rounding_mode="trunc") for pair in pairs]
    with running_as(ops=None):
        got = [torch.div(*pair, rounding_mode="trunc") for pair in pairs]
    assert flag_gems.stats()["div"].triton == len(pairs)
    assert not torch.equal(wanted[0], (x.double() / y).trunc().to(dtype))
    assert list(map(torch.equal, got, wanted)) == [True] * len(pairs)


def test_numbers_keep_every_bit_that_the_dtype_has():
    x, half = tensor([1.0, 3.0], torch.float64), tensor([0.1, 1e-3], torch.float16)
    with running_as(ops=None):
        got = [(x * 0.1).tolist(), (half == 0.1).tolist(), (half * 1e5).tolist()]
    assert got == [[0.1, 3 * 0.1], [True, False], (half * 1e5).tolist()]


def random_operand(rng, shape):
    """A number, or a tensor that broadcasts to `shape`, in any dtype, order, spacing and alignment."""
    if rng.random() < 0.15:
        return rng.choice([True, 1, 1.0, 3, -0.5])
    own = [
        size if rng.random() < 0.8 else 1 for size in shape[rng.choice([0, 0, rng.randint(0, len(shape))]) :]
    ]
    order, steps = rng.sample(range(len(own)), len(own)), [rng.choice([1, 1, 2]) for _ in own]
    stored = torch.randint(0, 9, [own[dim] * steps[dim] + 1 for dim in order]).to(DEVICE, rng.choice(ALL))
    x = stored.permute([order.index(dim) for dim in range(len(own))])
    first = rng.randint(0, 1)
    x = x[tuple(slice(first, first + size * step, step) for size, step in zip(own, steps, strict=True))]
    return x.clone() if rng.random() < 0.4 else x


@pytest.mark.parametrize("form", [None, "sm_90", "ascend910b"])
@pytest.mark.parametrize("seed", range(3))
def test_any_shapes_strides_and_dtypes(form, seed):
    rng, drawn = random.Random(seed), []
    torch.manual_seed(seed)
    while len(drawn) < 25:
        shape = [rng.choice([1, 2, 3, 5, 17, 40]) for _ in range(rng.randint(0, 5))]
        x, y = random_operand(rng, shape), random_operand(rng, shape)
        if (
            math.prod(shape) < 6000
            and isinstance(x, torch.Tensor)
            and (form != "ascend910b" or not has_fp64(x, y))
        ):
            drawn.append((rng.choice([torch.add, torch.mul, torch.gt, torch.div]), x, y))
    with checked_against_pytorch(form, wide=seed == 0):
        for function, x, y in drawn:
            function(x, y), x.to(torch.float32), x.flip(list(range(x.ndim)))


def has_fp64(*values):
    return any(getattr(value, "dtype", None) == torch.float64 for value in values)


def test_dense_input_takes_the_flat_path_in_any_order_of_dimensions():
    x = Tensors()(2, 3, 4, 5).permute(0, 3, 1, 2)
    with checked_against_pytorch("sm_90") as ran:
        x * x
    assert "rows" not in ran.launches[0].arguments


@interpreter_only
def test_offsets_past_32_bits():
    storage = torch.empty(2**31 + 64, dtype=torch.int8)  # Pages that nothing touches take no memory.
    far = storage.as_strided((3, 4), (2**30, 1))
    with running_as(ops=None):
        far.copy_(torch.arange(12).view(3, 4)).mul_(2)
        got = (far + 1).tolist(), far.flip(0)[0].tolist(), far.sum().item()
    assert storage[2**31 : 2**31 + 4].tolist() == [16, 18, 20, 22]
    assert got == ([[1, 3, 5, 7], [9, 11, 13, 15], [17, 19, 21, 23]], [16, 18, 20, 22], 132)


def test_out_may_be_an_input_and_an_empty_one_takes_the_inputs_layout():
    x, y = Tensors()(2, 4, 5)
    with checked_against_pytorch():
        assert torch.sub(x, y, out=y) is y and x.add_(x) is x
        assert torch.exp(x.T, out=x.new_empty(0)).stride() == (1, 5)


REFUSED = {
    "growing in place": lambda r: r(1, 4).add_(r(3, 4)),
    "growing an empty tensor in place": lambda r: r(0).add_(r(3, 1)),
    "shifted overlap": lambda r: (x := r(9))[1:].add_(x[:-1]),
    "writing a broadcast": lambda r: r(1).expand(3).neg_(),
    "floats into integers": lambda r: r(3).long().mul_(0.5),
    "a fill that overflows": lambda r: r(3).half().masked_fill(r(3) > 0, -1e9),
    "a fractional alpha": lambda r: torch.add(r(3).long(), 1, alpha=0.5),
    "bool minus bool": lambda r: (r(3) > 0) - True,
    "a negative integer power": lambda r: r(3).long() ** -1,
    "shapes": lambda r: r(3) * r(4),
    "cat onto an input": lambda r: torch.cat([x := r(2), x[:0]], out=x),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_what_pytorch_refuses_gives_its_own_error(call):
    with pytest.raises(RuntimeError) as wanted:
        call(Tensors())
    with running_as(ops=None, strict=False), pytest.raises(wanted.type) as got:
        call(Tensors())
    assert str(got.value).splitlines()[0] == str(wanted.value).splitlines()[0]


@interpreter_only
def test_dividing_an_integer_by_zero_raises_on_the_cpu():
    with running_as(ops=None), pytest.raises(RuntimeError, match="ZeroDivisionError"):
        tensor([4, 4]) // tensor([2, 0])


def test_a_number_in_a_declined_call_promotes_as_a_number():
    z, whole = Tensors(torch.complex64)(3), tensor([1, 2], torch.int32)
    attempts = [
        lambda: z * 0.5,
        lambda: z.conj() + 1,
        lambda: 2 - z,
        lambda: whole * 2j,
        lambda: whole % (2**40 + 3),
    ]
    wanted = [call() for call in attempts]
    with running_as(ops=None, strict=False):
        got = [call() for call in attempts]
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert all(flag_gems.stats()[op].native for op in ("mul", "add", "remainder"))


def test_a_changing_number_keeps_its_plan():
    x = Tensors()(4)
    with running_as(ops=None):
        for step in range(1, 20):
            x.mul_(0.9**step).add_(x, alpha=-1e-3 / step).fill_(step + 1.5)
        assert len((calls.replaying or current_engine()).cache) == 3


def test_the_cpp_key_has_the_same_ranges():
    source = (Path(__file__).parents[2] / "cpp/src/core/key.cpp").read_text()
    names = dict(re.findall(r"constexpr double (\w+) = (0x\S+);", source), kInfinity="inf")
    listed = re.sub(
        r"k[A-Z]\w+", lambda name: names[name[0]], re.search(r"kEdges = \{(.*?)\}", source, re.S)[1]
    )

    def value(text):
        first, _, less = text.partition(" - ")
        return (float.fromhex(first) if "x" in first else float(first)) - float(less or 0)

    assert tuple(value(text.strip()) for text in listed.split(",")) == EDGES


@pytest.mark.parametrize("form", [None, "sm_90"])
def test_cat_and_stack_share_launches_among_small_inputs(form):
    r = Tensors()
    columns, cache, image = list(r(3, 40).T), r(1, 2, 5, 8), r(2, 3, 4, 5).permute(0, 3, 1, 2)
    with checked_against_pytorch(form, ops=["cat"]) as ran:
        torch.stack(columns)
        assert ran.kernels == ["map_joined"] * 2
        torch.cat([cache.new_empty(0), cache, cache[:, :, :1].half(), cache[:, :, ::2]], -2)
        torch.cat([image, image], 1)


def test_many_contiguous_inputs_are_stacked_in_one_launch():
    r = Tensors()
    scalars = [r() for _ in range(70)]
    with checked_against_pytorch("sm_90", ops=["cat"]) as ran:
        torch.stack(scalars)
    assert ran.kernels == ["each_part"]


@pytest.mark.parametrize("form", [None, "sm_90"])
@pytest.mark.parametrize("unit", [1, 16])
def test_many_inputs_of_any_width_and_dtype_are_copied_as_jobs(form, unit, monkeypatch):
    monkeypatch.setattr(cat_ops, "_LARGEST_JOB", 600 * unit)
    r = Tensors()
    images = [r(2, 5, 7, width * unit).permute(0, 3, 1, 2) for width in (2, 3, 9, 8, 2, 4)]
    rows = [r(3, width, unit) for width in (1, 2, 190, 1, 5)]
    rows[1], rows[3] = rows[1] > 0, rows[3].half()
    with checked_against_pytorch(form, ops=["cat"]) as ran:
        torch.cat(images, 1)
        torch.cat(rows, 1)
    assert ran.kernels.count("map_same") == 1  # The largest image.
    assert {launch.arguments["UNIT"] for launch in ran.launches[1:]} == {unit}


def test_padding_and_the_gradients_of_slices_write_once():
    x, ones = Tensors()(3, 4, 6, grad=True), torch.ones(3, 2, device=DEVICE)
    with checked_against_pytorch(
        "sm_90", ops=["constant_pad_nd", "slice_backward", "select_backward"]
    ) as ran:
        F.pad(x, (2, -1, 0, 3), value=7)
        x[:, 1, 2:4].backward(ones)
    assert ran.kernels == ["map_padded"] * 3


@pytest.mark.parametrize("bounds", [(0, 5, 0.5), (1.5, 9, 2.5), (4, -3, -1.5)])
def test_an_int32_range_with_fractional_bounds_is_pytorchs(bounds):
    with checked_against_pytorch(ops=["arange"]) as ran:
        torch.arange(*bounds, dtype=torch.int32, device=DEVICE)
    assert len(ran.launches) == 1
