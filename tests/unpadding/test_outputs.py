"""Whatever a script can see has stock's shape and values, at masked positions too."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.fusion.unpadding.history import ASK, KEPT, NO_OPTIMIZER, READ, History, history_of
from flag_gems.runtime import calls, policy
from tests.models import tiny
from tests.replay.scripts import with_lora
from tests.unpadding.scripts import (
    OPS,
    SKIPPED,
    after_the_first,
    assert_as_stock,
    batch,
    gradients,
    training,
    with_a_window,
    with_dropout,
)


@pytest.fixture
def large(monkeypatch):
    """No trained weights are small enough to copy."""
    monkeypatch.setattr(policy, "MOST_COPIED_BYTES", 0)


def reading(read, steps=1):
    """`read(model, outputs)` takes the place of the backward pass."""

    def script(model):
        for step in range(steps):
            yield from read(model, model(**batch(step, "left")))
            yield from gradients(model)

    return script


def logits(model, outputs):
    yield outputs.logits.clone()


def test_logits_that_are_read_from_the_start_keep_the_model_padded():
    assert assert_as_stock(reading(logits, 2), is_watched=True) == after_the_first(1, READ)


def test_logits_that_are_first_read_in_a_later_step_are_computed_and_the_model_stays_padded():
    assert assert_as_stock(reading(logits, 2)) == {SKIPPED: 1, READ: 1}


def test_hidden_states_come_from_a_padded_call():
    def script(model):
        for asked in ({"output_hidden_states": True}, {}, {"output_hidden_states": True}):
            yield from model(**batch(), **asked).hidden_states or ()

    assert assert_as_stock(script) == {f"the script asks for its hidden states; {ASK}": 2, SKIPPED: 1}


def test_the_cache_with_its_gradient():
    def cache(model, outputs):
        layers = next(x for x in outputs.values() if hasattr(x, "layers")).layers
        yield from (x.clone() for layer in layers for x in (layer.keys, layer.values))
        layers[1].keys.square().mean().backward()

    assert assert_as_stock(reading(cache), with_a_window()) == {SKIPPED: 1}


@pytest.mark.parametrize("is_reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_second_loss_that_covers_the_padding_has_that_steps_dropout(is_reentrant):
    def second_loss(model, outputs):
        model.model.norm.weight.register_hook(lambda grad: grad + 1)
        outputs.logits.retain_grad()
        (outputs.loss + outputs.logits.square().mean()).backward()
        yield outputs.logits.grad

    model = with_dropout()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert assert_as_stock(reading(second_loss), model) == {SKIPPED: 1}


def test_a_penalty_on_the_gradient():
    def penalty(model, outputs):
        (grad,) = torch.autograd.grad(outputs.loss, model.model.norm.weight, create_graph=True)
        yield from (grad, *torch.autograd.grad(grad.square().sum(), model.lm_head.weight))

    assert assert_as_stock(reading(penalty)) == {SKIPPED: 1}


def test_adapters_are_as_they_were_after_a_step_by_hand_and_a_switch():
    def after_the_step(model, outputs):
        for x in model.parameters():
            x.data += x.requires_grad
        with model.eval().disable_adapter():
            yield outputs.logits.clone()

    model = with_lora(tiny(layers=1), lora_dropout=0.3)
    assert assert_as_stock(reading(after_the_step), model, (*OPS, "gemm")) == {SKIPPED: 1}


def stepping(keeps_from, steps):
    def script(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(steps):
            outputs = model(**batch(step))
            outputs.loss.backward()
            outputs = outputs if step >= keeps_from else None
            optimizer.step()
            yield from [outputs.logits.clone()] if outputs and keeps_from else ()

    return script


def test_outputs_of_large_weights_that_are_unexpectedly_alive_are_answered_before_the_step(large):
    found = assert_as_stock(stepping(keeps_from=1, steps=3), is_watched=True)
    assert found == after_the_first() | {KEPT: 1}


def test_large_weights_stay_padded_if_outputs_are_kept_or_there_is_no_optimizer(large):
    assert assert_as_stock(stepping(keeps_from=0, steps=2), is_watched=True) == after_the_first(1, KEPT)
    assert assert_as_stock(lambda model: [model(**batch()).loss]) == {NO_OPTIMIZER: 1}


@pytest.mark.parametrize("name", ["lm_head", "model.layers.0.mlp.up_proj"])
def test_no_value_is_made_up_once_a_weight_that_was_not_copied_has_changed(name):
    model = with_lora(tiny(layers=1), lora_dropout=0.3)
    history_of(model.get_base_model()).has_fused_loss = True
    with flag_gems.use_gems(include=(*OPS, "gemm")):
        outputs = model(**batch())
    nn.init.zeros_(model.get_base_model().get_submodule(name).weight)
    with pytest.raises(RuntimeError, match="weights have changed outside an optimizer's step"):
        outputs.logits.sum()


@pytest.mark.parametrize("change", ["merge", "output layer"])
def test_frozen_weights_that_are_written_through_data(change):
    def script(model):
        outputs = model(**batch())
        model.merge_adapter() if change == "merge" else model.lm_head.weight.data.zero_()
        yield outputs.logits + 0

    assert assert_as_stock(script, with_lora(tiny(layers=1))) == {SKIPPED: 1}


def test_a_kept_loss_holds_no_copy_of_the_weights(monkeypatch):
    tapes, protect = [], History.protect
    monkeypatch.setattr(History, "protect", lambda self, x: tapes.append(weakref.ref(x)) or protect(self, x))
    model = with_dropout()
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def script(model):
        yield from training()(model)  # Capturing leaves garbage.
        gc.disable()
        try:
            yield from training()(model)
            assert not tapes or tapes[1]() is None
        finally:
            gc.enable()

    assert assert_as_stock(script, model) == {SKIPPED: 2}


def test_on_a_device_a_batch_with_fewer_tokens_than_its_hidden_size_is_packed_too(monkeypatch):
    """There `policy="auto"` computes a padded call's logits at once."""

    def script(model):
        with monkeypatch.context() as patch:
            if calls.settings.patched:
                patch.setattr(calls, "settings", replace(calls.settings, weighs_speed=True))
            for step in range(2):
                yield model(**batch(step, width=20, lengths=(20, 4))).loss

    for limit in ("LEAST_LOGITS", "LEAST_SKIPPED_WORK"):
        monkeypatch.setattr(policy, limit, 0)
    assert assert_as_stock(script, tiny(layers=1, hidden_size=48), is_watched=True) == after_the_first()
