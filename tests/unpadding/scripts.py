"""Padded batches, and a script's results on stock PyTorch beside those with padding skipped."""

import collections
import copy

import torch

import flag_gems
from flag_gems.fusion.unpadding import state
from flag_gems.fusion.unpadding.history import FIRST_STEP, history_of
from tests.harness import DEVICE, INTERPRETED
from tests.models import tiny, tokens

FUSED = ("attention", "cross_entropy", "rms_norm", "rope", "gated", "gemm")
OPS = FUSED[:2] if INTERPRETED else FUSED
"""The interpreter is slow, so in most tests the rest of a layer is PyTorch's own ops."""
SKIPPED = state.SKIPPED


def mask_of(side="right", width=24, lengths=(24, 7, 11)):
    places, lengths = torch.arange(width), torch.tensor(lengths)[:, None]
    masks = {
        "right": places < lengths,
        "left": places >= width - lengths,
        "inside": (places < lengths // 2) | ((places >= lengths // 2 + 3) & (places < lengths + 3)),
    }
    return masks[side].long().to(DEVICE)


def batch(seed=0, side="right", **sizes):
    """As transformers' collators make it. Masked tokens are not all alike, so a wrong value there shows."""
    mask = mask_of(side, **sizes)
    ids = tokens(*mask.shape, seed)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def gradients(model):
    found = [x.grad for x in model.parameters() if x.requires_grad]
    model.zero_grad()
    return found


def training(batch_of=batch, steps=1):
    def script(model):
        for step in range(steps):
            yield (loss := model(**batch_of(step)).loss)
            loss.backward()
            yield from gradients(model)

    return script


def outcomes():
    """Batches, by `SKIPPED` or the reason why not."""
    counts = collections.Counter()
    for (_, outcome), tally in state.outcomes.items():
        counts[outcome] += tally.batches
    return dict(counts)


def after_the_first(count=1, outcome=SKIPPED):
    return {FIRST_STEP: 1, outcome: count}


def with_dropout(layers=1):
    return tiny("phi3", layers=layers, resid_pdrop=0.3)


def with_a_window():
    model = tiny("qwen3", use_sliding_window=True, sliding_window=5, max_window_layers=1)
    assert model.config.layer_types == ["full_attention", "sliding_attention"]
    return model


def assert_as_stock(script, model=None, ops=OPS, tolerance=2e-4, is_watched=False, **options):
    """`script(model)` yields tensors. A last random number shows that every draw was stock's.

    Unless it `is_watched`, the model has had its first step, which saves the test a capture.
    """
    model = model or tiny(layers=1)
    if not is_watched:
        history_of(getattr(model, "get_base_model", lambda: model)()).has_fused_loss = True

    def run(model):
        torch.manual_seed(0)
        return [*script(model), torch.rand(1, device=DEVICE)]

    wanted = run(copy.deepcopy(model))
    flag_gems.reset_stats()
    with flag_gems.use_gems(include=ops, **options):
        got = run(model)
    assert not flag_gems.runtime.stats.turned_off
    for place, (x, y) in enumerate(zip(got, wanted, strict=True)):
        assert (x is None) == (y is None), place
        if x is not None:
            assert x.shape == y.shape and x.dtype == y.dtype, place
            assert (x - y).double().norm() <= tolerance * y.double().norm() + 1e-6, place
    return outcomes()
