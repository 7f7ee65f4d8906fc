"""torch.optim's default Adam and AdamW take one pass, and stay interchangeable with PyTorch's."""

import contextlib
import copy

import pytest
import torch

import flag_gems
from tests.harness import Tensors, every_dtype, running_as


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
