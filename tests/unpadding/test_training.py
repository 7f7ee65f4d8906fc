"""Under plain `enable()`, a padded batch runs packed, with stock's loss, gradients and random draws."""

import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.fusion.unpadding.call import TOO_LITTLE
from flag_gems.fusion.unpadding.history import FIRST_STEP
from tests.fusion.test_quantized_layers import qlora
from tests.harness import DEVICE
from tests.models import tiny
from tests.replay.scripts import with_lora
from tests.unpadding.scripts import (
    FUSED,
    OPS,
    SKIPPED,
    after_the_first,
    assert_as_stock,
    batch,
    gradients,
    outcomes,
    training,
)

SIDES = ("right", "left", "inside")


def on_every_side(step):
    return batch(step, ("right", *SIDES)[step])


def test_padding_on_the_right_on_the_left_and_inside():
    assert assert_as_stock(training(on_every_side, 4), ops=FUSED) == after_the_first(3)
    counts = flag_gems.stats()
    assert counts["programmable_attention_backward"].triton == 2 * 4
    assert not any(x.reasons for x in counts.values())


def test_labels_at_padded_positions_given_positions_and_embeddings():
    embeddings = torch.randn(3, 24, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def script(model):
        for step, side in enumerate(("right", *SIDES)):
            inputs = batch(step, side)
            inputs["labels"][1:, [1, 5, 20]] = 7
            positions = (inputs["attention_mask"].cumsum(1) * 2 + step) % 17
            given = embeddings.clone().requires_grad_()
            loss = model(
                **inputs | {"input_ids": None, "inputs_embeds": given, "position_ids": positions}
            ).loss
            loss.backward()
            yield from (loss, given.grad, *gradients(model))

    assert assert_as_stock(script, tiny(layers=1)) == after_the_first(3)


def test_labels_that_are_shifted_already():
    def shifted(step):
        inputs = batch(step)
        return inputs | {"shift_labels": inputs["labels"].roll(2, 1), "num_items_in_batch": 9}

    assert assert_as_stock(training(shifted), tiny(layers=1)) == after_the_first()


def test_a_window_counts_the_padding_inside_a_row():
    model = tiny("qwen3", use_sliding_window=True, sliding_window=5, max_window_layers=1)
    assert model.config.layer_types == ["full_attention", "sliding_attention"]
    assert assert_as_stock(training(on_every_side, 4), model) == after_the_first(3)


def test_eager_attention_with_a_cap_is_packed_unless_a_masked_token_predicts():
    model = tiny("gemma2", layers=1, attn_implementation="eager", sliding_window=5)
    found = assert_as_stock(training(lambda step: batch(step, ("right", "right", "left")[step]), 3), model)
    assert found.pop(FIRST_STEP) == found.pop(SKIPPED) == 1
    assert list(found) == ["a masked token predicts a label, and eager attention may show it all the padding"]


@pytest.mark.parametrize("is_checkpointed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_experts_with_their_router_loss(is_checkpointed):
    model = tiny("qwen3_moe", layers=1, output_router_logits=True, router_aux_loss_coef=1.0)
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def script(model):
        for step in range(3):
            outputs = model(**batch(step, "left"))
            outputs.loss.backward()
            yield from (outputs.loss, outputs.aux_loss, *gradients(model))
        yield from outputs.router_logits

    assert assert_as_stock(script, model, (*OPS, "fused_experts")) == after_the_first(2)
    assert flag_gems.stats()["fused_experts"].triton >= 3


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_the_packed_row_with_the_same_dropout(is_reentrant, monkeypatch):
    model, lengths = tiny("phi3", resid_pdrop=0.3), []
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    attend = flag_gems.fusion.transformers.attention._attempt

    def script(model):
        yield from training()(model)
        with monkeypatch.context() as patch:
            patch.setattr(
                flag_gems.fusion.transformers.attention,
                "_attempt",
                lambda q, *rest: lengths.append(q.shape[::2]) or attend(q, *rest),
            )
            yield from training(steps=1)(model)

    assert assert_as_stock(script, model) == after_the_first(2)
    assert lengths == [(1, 48)] * 4


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_lora_keeps_its_dropout(dtype):
    def script(model):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype != torch.float32):
            yield from training()(model)

    model = with_lora(tiny(layers=1, dtype=dtype), lora_dropout=0.3)
    tolerance = 2e-4 if dtype == torch.float32 else 16 * torch.finfo(dtype).eps
    assert assert_as_stock(script, model, (*OPS, "gemm"), tolerance) == after_the_first()
    assert flag_gems.fusion.account.summary().sites["LoRA adapter"] == {None: 7}


@pytest.mark.slow
def test_qlora_is_packed_in_four_bits_and_not_in_eight(tmp_path):
    model = qlora(4, torch.float32, tmp_path, lora_dropout=0.3)
    assert assert_as_stock(training(steps=3), model, (*OPS, "gemm")) == after_the_first(2)
    model = qlora(8, torch.float32, tmp_path)
    with flag_gems.use_gems(include=OPS):
        list(training()(model))
    assert any("INT8 matmul depends on every token" in reason for reason in outcomes())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_other_families(family):
    model = tiny(family, layers=1, **{"hidden_dropout_prob" if family == "bert" else "resid_pdrop": 0.2})
    assert assert_as_stock(training(on_every_side, 4), model) == after_the_first(3)


def test_a_batch_with_too_little_padding_runs_padded():
    script = training(lambda step: batch(step, lengths=(24, 23, 22)))
    assert assert_as_stock(script, tiny(layers=1)) == after_the_first(1, TOO_LITTLE)


class Mixing(nn.Module):
    def __init__(self, inner, mix):
        super().__init__()
        self.inner, self.mix = inner, mix

    def forward(self, x):
        return self.mix(self.inner(x))


@pytest.mark.parametrize(
    ("mix", "reason"),
    [
        (lambda x: x + x.roll(1, 1), "may mix its tokens in roll"),
        pytest.param(lambda x: x - x.mean(0), "may mix its tokens in mean", marks=pytest.mark.slow),
        pytest.param(lambda x: x.softmax(1), "may mix its tokens in softmax", marks=pytest.mark.slow),
        pytest.param(lambda x: x / x.shape[1], "may mix its tokens in truediv", marks=pytest.mark.slow),
    ],
    ids=["length", "batch", "softmax", "count"],
)
def test_a_later_layer_whose_tokens_meet_makes_the_model_run_padded(mix, reason):
    model = tiny("phi3", resid_pdrop=0.3)
    model.model.layers[1].mlp = Mixing(model.model.layers[1].mlp, mix)
    found = assert_as_stock(training(steps=3), model)
    assert found == after_the_first(2, f"its Phi3DecoderLayer {reason}")


def test_attention_with_dropout_runs_padded():
    found = assert_as_stock(training(), tiny(layers=1, attention_dropout=0.2, attn_implementation="eager"))
    assert SKIPPED not in found and any("attention with dropout" in reason for reason in found)


def test_a_hook_that_is_added_later_sees_stocks_values_once():
    def script(model):
        yield from training()(model)
        seen = []
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: seen.append(out))
        yield from training(steps=1)(model)
        yield from seen

    reason = "its LlamaDecoderLayer calls its mlp as it is, since that has hooks"
    assert assert_as_stock(script) == after_the_first() | {reason: 1}
