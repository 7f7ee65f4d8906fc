import functools

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.modules import GemsGeluAndMul, GemsSiluAndMul
from tests.harness import Tensors, check, every_dtype, running_as

GATES = {
    "silu": (GemsSiluAndMul(), F.silu),
    "gelu": (GemsGeluAndMul(), F.gelu),
    "gelu_tanh": (GemsGeluAndMul("tanh"), functools.partial(F.gelu, approximate="tanh")),
}
every_gate = pytest.mark.parametrize("name", GATES)


@every_gate
@every_dtype
def test_halves_of_one_projection_with_gradients(name, dtype):
    fused, activation = GATES[name]
    x = Tensors(dtype)(3, 5, 80, scale=3, grad=True)
    ran = check(
        lambda x: fused(*x.chunk(2, -1)),
        x,
        reference=lambda x: activation(x[..., :40]) * x[..., 40:],
        form="sm_90",
    )
    assert ran.kernels == ["map_gated", "map_gated_backward"]


def test_it_broadcasts_and_promotes():
    r = Tensors()
    gate, up = r(4, 1, grad=True, dtype=torch.bfloat16), r(3, grad=True)
    check(flag_gems.silu_and_mul, gate, up, reference=lambda a, b: F.silu(a) * b)


@every_gate
def test_backward_runs_twice_and_overwrites_nothing(name):
    gate, up, grad = (Tensors(seed=seed)(4, 8, grad=True) for seed in range(3))
    before = [x.detach().clone() for x in (gate, up, grad)]
    with running_as():
        y = GATES[name][0](gate, up)
        first, second = (torch.autograd.grad(y, (gate, up), grad, retain_graph=True) for _ in range(2))
    torch.testing.assert_close((first, [gate, up, grad]), (second, before), rtol=0, atol=0)


@every_gate
def test_second_derivatives_and_torch_func_are_right(name):
    fused, activation = GATES[name]
    gate, up = (Tensors(torch.float64, seed)(3, grad=True) for seed in range(2))
    assert torch.autograd.gradgradcheck(fused, (gate, up), fast_mode=True)
    wanted = torch.func.jacrev(lambda x: activation(x) * up)(gate)
    torch.testing.assert_close(torch.func.jacrev(lambda x: fused(x, up))(gate), wanted)


def test_it_passes_opcheck():
    r = Tensors()
    torch.library.opcheck(torch.ops.flag_gems.gated, (r(8, 4, grad=True).T, r(4, 8, grad=True), "silu"))
    assert flag_gems.stats()["gated_backward"].triton


def test_an_unknown_approximation_is_named():
    with pytest.raises(ValueError, match="approximate is 'fast'"):
        flag_gems.gelu_and_mul(*Tensors()(2, 3), "fast")
