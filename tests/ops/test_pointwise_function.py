import pytest
import torch
import triton
import triton.language as tl

import flag_gems
from tests.harness import DEVICE, Tensors, check


def hypot_backward(grad, x, y):
    length = tl.sqrt(x * x + y * y)
    return grad * x / length, grad * y / length


@flag_gems.pointwise(promotion="int_to_float", backward=hypot_backward)
def hypot(x, y):
    return tl.sqrt(x * x + y * y)


@flag_gems.pointwise(outputs=2)
@triton.jit
def sum_and_gap(x, y=2):
    return x + y, x - y


@flag_gems.pointwise(promotion="bool")
def is_even(x):
    return x % 2 == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_it_broadcasts_and_has_the_gradient_that_it_was_given(dtype):
    r = Tensors(dtype)
    ran = check(hypot, r(5, 3, grad=True), r(4, 1, 1, grad=True), reference=torch.hypot, roundings=3)
    assert ran.kernels == ["map_hypot", "map_hypot_backward"]


def test_it_promotes_and_lays_out_as_aten_does():
    whole = torch.tensor([[3, 0], [-3, 6]], device=DEVICE).T
    torch.testing.assert_close(hypot(whole, 4), (whole * whole + 16).sqrt(), check_stride=True)
    torch.testing.assert_close(sum_and_gap(whole), (whole + 2, whole - 2))
    torch.testing.assert_close(sum_and_gap(y=whole.half(), x=0.5), (0.5 + whole.half(), 0.5 - whole.half()))
    assert is_even(whole).tolist() == [[False, False], [True, True]]
    assert flag_gems.stats()["sum_and_gap"].triton == 2


def test_out_is_written_and_autograd_hears_of_it():
    x = torch.tensor([3.0], device=DEVICE)
    assert (hypot(x, 4, out=x) is x, x.item(), x._version) == (True, 5, 1)


def test_it_runs_between_compiled_graphs():
    x = Tensors()(4)
    torch.testing.assert_close(
        torch.compile(lambda x: hypot(x + 1, 2) * 2, backend="eager")(x), hypot(x + 1, 2) * 2
    )


MISTAKES = {
    "shapes do not broadcast": lambda r: hypot(r(3), r(4)),
    "no kernel for complex64": lambda r: hypot(r(3, dtype=torch.complex64), 1),
    "y must be a tensor or a real number": lambda r: hypot(r(3), "4"),
    "needs at least one tensor": lambda r: hypot(3, 4),
    "overlaps another argument": lambda r: hypot((x := r(4))[1:], 1, out=x[:-1]),
    "sum_and_gap has no gradient": lambda r: sum_and_gap(r(3, grad=True))[0].sum().backward(),
    "promotion is 'wide'": lambda r: flag_gems.pointwise(promotion="wide"),
    "must take 1 gradients and then its 1 inputs": lambda r: flag_gems.pointwise(
        is_even.__wrapped__, backward=hypot_backward
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        MISTAKES[message](Tensors())
