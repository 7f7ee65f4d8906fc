"""Whatever a script can see has stock's shape and values, at masked positions too."""

import gc
import weakref

import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.fusion.unpadding import history
from flag_gems.fusion.unpadding.history import ASK, KEPT, NO_OPTIMIZER, READ
from flag_gems.runtime import policy
from tests.models import tiny
from tests.replay.scripts import with_lora
from tests.unpadding.scripts import (
    OPS,
    SKIPPED,
    after_the_first,
    assert_as_stock,
    batch,
    gradients,
    outcomes,
    training,
)

READ_LATER = after_the_first() | {READ: 1}


@pytest.fixture
def large(monkeypatch):
    """No trained weights are small enough to copy."""
    monkeypatch.setattr(policy, "MOST_COPIED_BYTES", 0)


def reading(read, first=1, **inputs):
    """Three steps. From the `first` on, `read(model, outputs)` takes the place of the backward pass."""

    def script(model):
        for step in range(3):
            outputs = model(**batch(step, "left"), **inputs)
            if step < first:
                outputs.loss.backward()
            else:
                yield from read(model, outputs)
            yield from gradients(model)

    return script


def logits(model, outputs):
    outputs.loss.backward()
    yield outputs.logits.clone()


def test_logits_that_are_read_from_the_start_keep_the_model_padded():
    assert assert_as_stock(reading(logits, first=0), tiny(layers=1)) == after_the_first(2, READ)


def test_logits_that_are_first_read_in_a_later_step_have_that_steps_dropout():
    assert assert_as_stock(reading(logits), tiny("phi3", resid_pdrop=0.3)) == READ_LATER


@pytest.mark.parametrize("first", [0, 2])
def test_hidden_states_come_from_a_padded_call(first):
    def script(model):
        for step in range(3):
            outputs = model(**batch(step), output_hidden_states=step >= first)
            yield from outputs.hidden_states or ()

    found = assert_as_stock(script, tiny(layers=1))
    assert found[f"the script asks for its hidden states; {ASK}"] == (1 if first else 2)
    assert found.get(SKIPPED) == (1 if first else None)


def test_the_cache_of_a_window_too():
    def cache(model, outputs):
        layers = next(x for x in outputs.values() if hasattr(x, "layers")).layers
        yield from (x.clone() for layer in layers for x in (layer.keys, layer.values))
        (outputs.loss + layers[1].keys.square().mean()).backward()

    model = tiny("qwen3", use_sliding_window=True, sliding_window=5, max_window_layers=1)
    assert assert_as_stock(reading(cache), model) == READ_LATER


@pytest.mark.parametrize(
    "is_reentrant", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in (False, True))]
)
def test_a_second_loss_that_covers_the_padding(is_reentrant):
    def second_loss(model, outputs):
        hook = model.model.norm.weight.register_hook(lambda grad: grad + 1)
        outputs.logits.retain_grad()
        (outputs.loss + outputs.logits.square().mean()).backward()
        hook.remove()
        yield outputs.logits.grad

    model = tiny("phi3", resid_pdrop=0.3)
    if is_reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert assert_as_stock(reading(second_loss), model) == READ_LATER


@pytest.mark.slow
def test_a_penalty_on_the_gradient():
    def penalty(model, outputs):
        (grad,) = torch.autograd.grad(outputs.loss, model.model.norm.weight, create_graph=True)
        (found,) = torch.autograd.grad(grad.square().sum(), model.lm_head.weight)
        yield from (grad, found)

    assert assert_as_stock(reading(penalty), tiny(layers=1))[SKIPPED] == 1


def test_adapters_are_as_they_were_after_a_step_by_hand_and_a_switch():
    def after_the_step(model, outputs):
        outputs.loss.backward()
        for x in model.parameters():
            if x.requires_grad:
                x.data -= x.grad
        with model.eval().disable_adapter():
            yield outputs.logits.clone()
        model.train()

    assert assert_as_stock(reading(after_the_step), with_lora(tiny(layers=1), lora_dropout=0.3)) == READ_LATER


def stepping(keeps_from, steps=4):
    def script(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(steps):
            outputs = model(**batch(step))
            outputs.loss.backward()
            yield outputs.loss
            outputs = outputs if step >= keeps_from else None
            optimizer.step()
            optimizer.zero_grad()
            if outputs is not None and step == 2:
                yield outputs.logits.clone()

    return script


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_large_weights_outputs_that_are_unexpectedly_alive_are_answered_before_the_step(
    large, is_checkpointed
):
    model = tiny(layers=1)
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert assert_as_stock(stepping(keeps_from=2), model) == after_the_first(2) | {KEPT: 1}


def test_large_weights_stay_padded_if_outputs_are_kept_or_there_is_no_optimizer(large):
    assert assert_as_stock(stepping(keeps_from=0, steps=2), tiny(layers=1)) == after_the_first(1, KEPT)
    assert assert_as_stock(training(), tiny(layers=1)) == after_the_first(1, NO_OPTIMIZER)


def test_no_value_is_made_up_once_large_weights_have_changed_unseen(large):
    model = tiny(layers=1)
    with flag_gems.use_gems(include=OPS):
        list(stepping(keeps_from=9, steps=1)(model))
        outputs = model(**batch())
    nn.init.zeros_(model.model.layers[0].mlp.up_proj.weight)
    with pytest.raises(RuntimeError, match="weights have changed outside an optimizer's step"):
        outputs.logits.sum()


def test_a_kept_loss_holds_no_copy_of_the_weights(monkeypatch):
    tapes, protect = [], history.History.protect
    monkeypatch.setattr(
        history.History, "protect", lambda self, x: tapes.append(weakref.ref(x)) or protect(self, x)
    )
    gc.disable()
    try:
        with flag_gems.use_gems(include=OPS):
            kept = list(training(steps=3)(tiny(layers=1)))
        assert kept[0].grad_fn and outcomes()[SKIPPED] == 2 and [x() for x in tapes] == [None, None]
    finally:
        gc.enable()
