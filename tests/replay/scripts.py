"""Runs a script on stock PyTorch and then with replay, and compares all that it gives."""

import collections
import copy

import torch

import flag_gems
from flag_gems.fusion.replay import state
from tests.harness import INTERPRETED
from tests.models import tiny, tokens

FUSED = ("rms_norm", "rope", "gated", "gemm")
OPS = ("gated",) if INTERPRETED else FUSED
"""The interpreter is slow, so in most tests the rest are recorded as PyTorch's own ops."""


def replaying(ops=OPS, **options):
    return flag_gems.use_gems(include=ops, replay=True, **options)


def outcomes(kinds=("Layer", "Block", "Mixer")):
    """Calls of the classes that end so, by "replayed" or the reason why not."""
    counts = collections.Counter()
    for (kind, outcome), count in state.outcomes.items():
        counts[outcome] += count * kind.endswith(kinds)
    return +counts


def assert_as_stock(script, model=None, ops=OPS, tolerance=2e-4, **counted):
    """`script(model)` yields tensors. They are compared only at its end, so an overwritten one shows."""
    model = model or tiny()

    def run(model):
        torch.manual_seed(0)
        return [*script(model), torch.rand(1, device=next(model.parameters()).device)]

    wanted = run(copy.deepcopy(model))
    with replaying(ops):
        got = run(model)
    assert not flag_gems.runtime.stats.turned_off
    assert len(got) == len(wanted)
    for place, (x, y) in enumerate(zip(got, wanted, strict=True)):
        assert (x is None) == (y is None), place
        if x is not None:
            assert x.shape == y.shape and x.dtype == y.dtype, place
            assert (x - y).double().norm() <= tolerance * y.double().norm() + 1e-6, place
    return outcomes(**counted)


def loss_of(model, seed, length=12, **inputs):
    ids = tokens(2, length, seed)
    return model(ids, labels=ids, **{"use_cache": False} | inputs).loss


def update(model):
    """Yields the gradients, and takes a step along them."""
    for x in model.parameters():
        yield x.grad
        if x.grad is not None:
            with torch.no_grad():
                x -= 0.01 * x.grad
    model.zero_grad()


def training(steps=5, loss_of=loss_of):
    def script(model):
        for step in range(steps):
            yield (loss := loss_of(model, step))
            loss.backward()
            yield from update(model)

    return script


def with_lora(model, **options):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()
