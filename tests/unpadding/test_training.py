"""Under plain `enable()`, a padded batch runs packed, with stock's loss, gradients and random draws."""

import pytest
import torch
import transformers
from torch import nn

import flag_gems
from flag_gems.fusion import account
from flag_gems.fusion.transformers import adapter, attention
from flag_gems.fusion.unpadding.call import TOO_LITTLE
from flag_gems.fusion.unpadding.history import READ
from flag_gems.runtime import policy
from tests.fusion.test_quantized_layers import qlora
from tests.harness import DEVICE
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

SIDES = ("right", "left", "inside")


def on_every_side(step):
    return batch(step, SIDES[step % 3])


def test_padding_on_the_right_on_the_left_and_inside():
    assert assert_as_stock(training(on_every_side, 4), is_watched=True) == after_the_first(3)
    counts = flag_gems.stats()
    assert counts["programmable_attention_backward"].triton == counts["cross_entropy"].triton == 4
    assert not any(x.reasons for x in counts.values())


def test_labels_at_padded_positions_given_positions_and_embeddings():
    embeddings = torch.randn(3, 24, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def script(model):
        for step, side in enumerate(SIDES[1:]):
            inputs, given = batch(step, side), embeddings.clone().requires_grad_()
            inputs["labels"][1:, [5, 20]] = 7
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) * 2 + step) % 17
            loss = model(**inputs | {"input_ids": None, "inputs_embeds": given}).loss
            loss.backward()
            yield from (loss, given.grad, *gradients(model))

    assert assert_as_stock(script) == {SKIPPED: 2}


def test_a_label_on_a_row_that_was_not_computed_gets_the_padded_pass(monkeypatch):
    """As when a model shifts its labels in a way that we did not foresee."""
    monkeypatch.setattr(adapter, "predicts_the_next_token", lambda model: False)
    assert assert_as_stock(training(lambda _: batch(side="left"), 2)) == {SKIPPED: 1, READ: 1}


def test_a_window_counts_the_padding_inside_a_row():
    assert assert_as_stock(training(lambda _: batch(side="inside")), with_a_window()) == {SKIPPED: 1}


@pytest.mark.slow
def test_eager_attention_is_packed_unless_a_token_that_predicts_sees_no_key():
    model = tiny("gemma2", layers=1, attn_implementation="eager", sliding_window=5)
    blind = "a masked token predicts a label, and eager attention shows it all the padding"
    assert assert_as_stock(training(lambda step: on_every_side(step + 1), 2), model) == {blind: 1, SKIPPED: 1}


@pytest.mark.slow
def test_experts_with_their_router_loss_and_shifted_labels_under_a_checkpoint():
    model = tiny("qwen3_moe", layers=1, output_router_logits=True, router_aux_loss_coef=1.0)
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def script(model):
        inputs = batch(side="left")
        outputs = model(**inputs, shift_labels=inputs["labels"].roll(2, 1))
        outputs.loss.backward()
        yield from (
            outputs.loss,
            outputs.aux_loss,
            *gradients(model),
            *(x + 0 for x in outputs.router_logits),
        )

    assert assert_as_stock(script, model, (*OPS, "fused_experts")) == {SKIPPED: 1}
    assert flag_gems.stats()["fused_experts"].triton >= 2


@pytest.mark.parametrize("is_reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_checkpoint_recomputes_the_packed_row_with_the_same_dropout(is_reentrant, monkeypatch):
    model, sizes, attend = with_dropout(layers=2), [], attention._attempt
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})

    def noting(q, *others):
        sizes.extend([q.shape[::2]] * flag_gems.runtime.stats.is_counting)
        return attend(q, *others)

    monkeypatch.setattr(attention, "_attempt", noting)
    assert assert_as_stock(training(), model) == {SKIPPED: 1}
    assert sizes == [(1, 48)] * 4


def test_lora_keeps_its_dropout():
    model = with_lora(tiny(layers=1), lora_dropout=0.3)
    assert assert_as_stock(training(), model, (*OPS, "gemm")) == {SKIPPED: 1}
    assert account.summary().sites["LoRA adapter"] == {None: 7}


@pytest.mark.slow
def test_qlora(tmp_path):
    model = qlora(4, torch.float32, tmp_path, lora_dropout=0.3)
    assert assert_as_stock(training(), model) == {SKIPPED: 1}


@pytest.mark.slow
def test_a_masked_language_model():
    model = tiny("bert", layers=1, hidden_dropout_prob=0.2)
    assert assert_as_stock(training(lambda _: batch(side="inside")), model) == {SKIPPED: 1}


@pytest.mark.slow
def test_transformers_trainer_drops_its_outputs_so_large_weights_need_no_copy(tmp_path, monkeypatch):
    rows = [{name: x[i].cpu() for name, x in batch(seed).items()} for seed in range(2) for i in range(3)]
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    options = {"per_device_train_batch_size": 6, "max_steps": 2, "optim": "sgd", "learning_rate": 0.1}

    def script(model):
        arguments = transformers.TrainingArguments(str(tmp_path), **quiet | options)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        yield from model.parameters()

    monkeypatch.setattr(policy, "MOST_COPIED_BYTES", 0)
    assert assert_as_stock(script, is_watched=True) == after_the_first()


def test_a_batch_with_too_little_padding_runs_padded():
    assert assert_as_stock(training(lambda _: batch(lengths=(24, 23, 22)))) == {TOO_LITTLE: 1}


class Rolling(nn.Module):
    def forward(self, x):
        return x.roll(1, 1)


def test_a_later_layer_whose_tokens_meet_makes_the_call_start_again_padded():
    model = with_dropout(layers=2)
    model.model.layers[1].mlp = Rolling()
    assert assert_as_stock(training(), model) == {"its Phi3DecoderLayer may mix its tokens in roll": 1}


@pytest.mark.slow
def test_a_hook_inside_a_layer_sees_stocks_values_once():
    def script(model):
        seen = []
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: seen.append(out))
        yield from training()(model)
        yield from seen

    reason = "its LlamaDecoderLayer calls its mlp as it is, since that has hooks"
    assert assert_as_stock(script, tiny()) == {reason: 1}
