"""torch.optim's default Adam and AdamW take one pass, and stay interchangeable with PyTorch's."""

import contextlib
import copy
import sys
from unittest import mock

import pytest
import torch

import flag_gems
from flag_gems.ops.catalog import OPS
from tests.harness import DEVICE, Tensors, every_dtype, running_as


def parameters(dtype):
    r = Tensors(dtype)
    return [
        r(5, 7, grad=True),
        r(130, grad=True),
        r(grad=True),
        r(3, 4, dtype=torch.float32).T.requires_grad_(),
    ]


def take_steps(optimizer, steps, scope):
    """The second parameter misses the second step."""
    for step in steps:
        r = Tensors(seed=step + 1)
        for place, x in enumerate(optimizer.param_groups[0]["params"]):
            x.grad = None if place == step == 1 else torch.empty_like(x).copy_(r(*x.shape))
        optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        with scope():
            optimizer.step()
    return optimizer.param_groups[0]["params"], optimizer.state_dict()["state"]


def ours():
    return running_as(ops=["adam_step"])


@every_dtype
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"weight_decay": 0.1, "maximize": True, "betas": (0.4, 0.95)}),
    ],
)
def test_stock_continues_from_its_state_dict(kind, options, dtype):
    stock, first, second = (kind(parameters(dtype), foreach=True, eps=1e-4, **options) for _ in range(3))
    wanted = take_steps(stock, range(5), contextlib.nullcontext)
    learned, _ = take_steps(first, range(3), ours)
    assert flag_gems.stats()["adam_step"].triton == 4  # The last step has two counts of steps.
    for x, value in zip(second.param_groups[0]["params"], learned, strict=True):
        x.data.copy_(value)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    rounding = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        take_steps(second, range(3, 5), contextlib.nullcontext), wanted, rtol=rounding, atol=rounding
    )


def test_it_is_one_launch_that_rounds_as_pytorch_does():
    """In bf16 PyTorch's weight decay is lost to rounding before the update is added."""
    x = Tensors(torch.bfloat16)(4096, grad=True)
    stock = x.detach().clone().requires_grad_()
    take_steps(torch.optim.AdamW([stock], foreach=True), range(1), contextlib.nullcontext)
    with ours() as ran:
        take_steps(torch.optim.AdamW([x], foreach=True), range(1), contextlib.nullcontext)
    assert len(ran.launches) == 1 and (x != stock).float().mean() < 0.01 and x._version > 0


@pytest.mark.parametrize(
    "options", [{"amsgrad": True}, {"dtype": torch.complex64}], ids=["amsgrad", "complex"]
)
def test_other_options_are_pytorchs(options):
    def run(scope):
        x = Tensors()(9).to(options.get("dtype", torch.float32)).requires_grad_()
        return take_steps(torch.optim.AdamW([x], foreach=True, amsgrad="amsgrad" in options), range(2), scope)

    torch.testing.assert_close(run(ours), run(contextlib.nullcontext), rtol=0, atol=0)
    assert flag_gems.stats()["adam_step"].native == 2


def test_a_compiled_step_is_undisturbed():
    def run(scope):
        optimizer = torch.optim.AdamW(parameters(torch.float32)[:1], foreach=True)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return take_steps(optimizer, range(1), scope)

    torch.testing.assert_close(run(ours), run(contextlib.nullcontext))
    assert flag_gems.stats()["adam_step"].triton == 0


def share_the_count(optimizer, first, second):
    optimizer.state[second]["step"] = optimizer.state[first]["step"]


def share_memory(optimizer, first, second):
    second.data = first.data


def share_memory_one_step_apart(optimizer, first, second):
    second.data = first.data
    optimizer.state[second]["step"] += 1


def use_as_its_own_gradient(optimizer, first, second):
    first.grad = first.data


@pytest.mark.parametrize(
    "entangle", [share_the_count, share_memory, share_memory_one_step_apart, use_as_its_own_gradient]
)
def test_entangled_parameters_take_pytorchs_passes(entangle):
    def run(scope):
        r = Tensors()
        pair = r(9, grad=True), r(9, grad=True)
        optimizer = torch.optim.AdamW(pair, lr=0.1, weight_decay=0.5, foreach=True)
        take_steps(optimizer, range(1), contextlib.nullcontext)
        entangle(optimizer, *pair)
        with scope:
            optimizer.step()
        return pair, optimizer.state_dict()["state"]

    got = run(running_as(ops=["adam_step"], strict=False))
    torch.testing.assert_close(got, run(contextlib.nullcontext()), rtol=0, atol=0)
    assert (flag_gems.stats()["adam_step"].triton, flag_gems.stats()["adam_step"].native) == (0, 1)


def test_a_patched_pass_runs():
    x = Tensors()(9, grad=True)
    before, optimizer = x.detach().clone(), torch.optim.Adam([x], foreach=True)
    with mock.patch.object(torch, "_foreach_addcdiv_"):
        take_steps(optimizer, range(1), ours)
    assert torch.equal(x, before)
    assert flag_gems.stats()["adam_step"].reasons == {"torch._foreach_addcdiv_ is patched": 1}


def test_nothing_is_planned_for_gradients_that_keep_changing_but_a_lasting_change_is():
    def steps_on_triton(absent):
        flag_gems.reset_stats()
        for missing in absent:
            for place, x in enumerate(params):
                x.grad = None if place in missing else torch.ones_like(x)
            optimizer.step()
        return flag_gems.stats()["adam_step"].triton

    params = [Tensors()(3, grad=True) for _ in range(8)]
    optimizer = torch.optim.AdamW(params, foreach=True)
    with flag_gems.use_gems(exclude=[name for name in OPS if name != "adam_step"]):
        assert steps_on_triton([()]) == 1
        assert steps_on_triton([(0,), (1, 2), (3,)]) == 0
        assert steps_on_triton([(0, 1, 2, 3)] * 3) == 2


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_a_capturable_optimizer_takes_one_pass_too(kind):
    devices = sys.modules["torch.optim.adam"], "_get_capturable_supported_devices"
    stock, fused = (
        kind(parameters(torch.float32), foreach=True, capturable=True, weight_decay=0.1) for _ in range(2)
    )
    wanted = take_steps(stock, range(3), lambda: mock.patch.object(*devices, lambda **_: [DEVICE]))
    torch.testing.assert_close(take_steps(fused, range(3), ours), wanted, rtol=1e-4, atol=1e-5)
    assert flag_gems.stats()[f"fused_{kind.__name__.lower()}_"].triton == 3
