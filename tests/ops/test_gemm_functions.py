import functools

import pytest
import torch

import flag_gems
from tests.harness import Tensors, assert_accurate, exact, with_gradients


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_functions_have_gradients_without_enable(name):
    r = Tensors()
    batch = (2,) if name.startswith("b") else ()
    inputs = [r(4, grad=True)] * ("add" in name) + [r(*batch, 3, 5, grad=True), r(*batch, 5, 4, grad=True)]
    factors = {"alpha": 0.5, "beta": -2} if "add" in name else {}
    got = with_gradients(functools.partial(getattr(flag_gems, name), **factors), *inputs)
    wanted = with_gradients(functools.partial(getattr(torch, name), **factors), *exact(*inputs))
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs)
    assert sum(record.triton for record in flag_gems.stats().values()) == 3


@pytest.mark.parametrize("enabled", [False, True])
def test_a_declined_call_is_counted_once(enabled):
    a, z = Tensors(torch.float64)(1, 1, 3, 3), Tensors(torch.complex64)(3, 3)
    if enabled:
        flag_gems.enable()
    assert flag_gems.mm(z, z).dtype == torch.complex64
    assert flag_gems.scaled_dot_product_attention(a, a, a).dtype == torch.float64
    assert [flag_gems.stats()[name].reasons for name in ("mm", "attention")] == [
        {"no kernel for complex64": 1},
        {"no kernel for float64": 1},
    ]


def test_baddbmm_takes_beta_then_alpha_by_position():
    r = Tensors()
    inputs = r(4), r(2, 3, 5), r(2, 5, 4)
    assert_accurate(flag_gems.baddbmm(*inputs, -2, 0.5), torch.baddbmm(*exact(*inputs), beta=-2, alpha=0.5))
    assert flag_gems.stats()["baddbmm"].triton == 1
