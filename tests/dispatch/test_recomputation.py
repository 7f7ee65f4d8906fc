"""A checkpoint's recomputation repeats its forward pass, on whichever side of a change it runs."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.tuning import Evidence
from tests.harness import DEVICE
from tests.models import tiny, tokens

ours = functools.partial(flag_gems.use_gems, policy="triton")
stock = contextlib.nullcontext

both_modes = pytest.mark.parametrize("reentrant", [False, True], ids=["saving", "reentrant"])
across_the_edge = pytest.mark.parametrize(
    ("forward", "backward"), [(ours, stock), (stock, ours)], ids=["out", "in"]
)


@both_modes
@across_the_edge
@pytest.mark.parametrize("nested", [False, True])
def test_dropout_draws_the_same_mask(reentrant, forward, backward, nested):
    x = torch.ones(256, device=DEVICE, requires_grad=True)
    saved = functools.partial(checkpoint, use_reentrant=reentrant)
    with forward():
        y = saved(functools.partial(saved, F.dropout) if nested else F.dropout, x)
    with backward():
        y.sum().backward()
        assert bool(flag_gems.all_registered_ops()) == (backward is ours)
    assert torch.equal(x.grad, y)
    assert any(flag_gems.stats()[op].triton for op in ("bernoulli_", "native_dropout")) == (forward is ours)


@both_modes
@across_the_edge
def test_a_checkpointed_model_has_its_gradients(reentrant, forward, backward):
    model = tiny(layers=1)
    wanted = torch.autograd.grad(model(tokens(), labels=tokens()).loss, list(model.parameters()))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with forward():
        loss = model(tokens(), labels=tokens(), use_cache=False).loss
    with backward():
        loss.backward()
    torch.testing.assert_close([x.grad for x in model.parameters()], list(wanted), rtol=1e-4, atol=1e-5)
    assert flag_gems.stats()["rope"].triton == (2 if forward is ours else 0)


@both_modes
def test_it_keeps_the_verdicts_of_its_forward_pass(reentrant):
    engine, seen = current_engine(), []

    def layer(x):
        seen.append(engine.evidence)
        return x.sin()

    with flag_gems.use_gems():
        y = checkpoint(layer, torch.ones(4, device=DEVICE, requires_grad=True), use_reentrant=reentrant)
        engine.adopt(newer := Evidence())
        y.sum().backward()
    assert seen[0] is seen[1] is not newer is engine.evidence
