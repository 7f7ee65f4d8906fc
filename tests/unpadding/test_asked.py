"""`unpad=True` extends the skipping to calls with no labels, and `unpad=False` turns it off."""

import io

import pytest
import torch
import transformers
from torch import nn

import flag_gems
from flag_gems.fusion.unpadding.models import UNLABELLED, UNWANTED
from tests.harness import DEVICE
from tests.models import tiny
from tests.unpadding.scripts import OPS, SKIPPED, assert_as_stock, batch, gradients, outcomes, training


def unlabelled(side="right"):
    return {name: x for name, x in batch(side=side).items() if name != "labels"}


def built(auto, like):
    torch.manual_seed(0)
    return auto.from_config(like.config).to(DEVICE).train()


def test_logits_and_hidden_states_are_stocks_where_the_mask_keeps_them_and_zeros_elsewhere():
    inputs, found = unlabelled("inside"), []
    kept = inputs["attention_mask"].bool()

    def script(model):
        outputs = model(**inputs, output_hidden_states=True)
        found[:] = outputs.logits, *outputs.hidden_states[1:]
        outputs.logits /= 2
        (outputs.logits[kept].square().mean() + outputs.hidden_states[1][kept].sum()).backward()
        yield from (x[kept] for x in (outputs.logits, *outputs.hidden_states))
        yield from gradients(model)

    assert assert_as_stock(script, unpad=True) == {SKIPPED: 1}
    assert all(type(x) is torch.Tensor and not x[~kept].any() for x in found)


def test_with_labels_it_needs_no_first_step_and_keeps_the_rows_that_predict():
    assert assert_as_stock(training(lambda step: batch(step, "left"), 1), tiny(layers=1), unpad=True) == {
        SKIPPED: 1
    }


def test_a_reward_model():
    def script(model):
        inputs = unlabelled()
        inputs["input_ids"] *= inputs["attention_mask"]
        yield (rewards := model(**inputs).logits)
        rewards.square().sum().backward()
        yield from gradients(model)

    model = built(transformers.AutoModelForSequenceClassification, tiny(layers=1))
    assert assert_as_stock(script, model, unpad=True) == {SKIPPED: 1}


@pytest.mark.parametrize("family", ["bert", pytest.param("modernbert", marks=pytest.mark.slow)])
def test_an_encoder_that_embeds(family):
    def script(model):
        for side in ("right", "inside"):
            inputs = unlabelled(side)
            outputs, mask = model(**inputs), inputs["attention_mask"][..., None]
            yield (mean := (outputs.last_hidden_state * mask).sum(1) / mask.sum(1))
            yield outputs.get("pooler_output")
            mean.square().sum().backward()
            yield from gradients(model)

    own = (
        {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2, "layers": 2}
        if family != "bert"
        else {"layers": 1}
    )
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=32,
        intermediate_size=48,
        num_attention_heads=2,
        num_hidden_layers=own.pop("layers"),
        vocab_size=96,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        initializer_range=0.2,
        attention_probs_dropout_prob=0.0,
        **own,
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).to(DEVICE).train()
    assert assert_as_stock(script, model, unpad=True) == {SKIPPED: 2}


def test_a_prompts_prefill():
    def script(model):
        options = {
            "max_new_tokens": 3,
            "do_sample": False,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        yield from model.eval().generate(**unlabelled("left"), **options).logits

    assert assert_as_stock(script, tiny(layers=1), unpad=True) == {SKIPPED: 1}


class Smoothing(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


def test_a_model_whose_tokens_meet_after_its_layers_runs_padded():
    model = tiny(layers=1)
    model.model.norm = Smoothing()
    found = assert_as_stock(lambda model: [model(**unlabelled("left")).logits[:, -1]], model, unpad=True)
    assert found == {"outside its layers, its hidden states go to cumsum, which may mix tokens": 1}


def report():
    flag_gems.report(text := io.StringIO())
    return " ".join(text.getvalue().split())


def test_the_report_gives_the_share_that_was_skipped_or_would_be():
    model, inputs = tiny(layers=1), unlabelled()
    for unpad in (None, False, True):
        with flag_gems.use_gems(include=OPS, unpad=unpad):
            model(**inputs)
    assert outcomes() == {UNLABELLED: 1, UNWANTED: 1, SKIPPED: 1}
    # 42 of 72 rows are kept, and their bucket has 48.
    assert "1 42% not skipped: unpad is False" in report() and "1 33% skipped" in report()


def test_patch_takes_it_for_one_model():
    model, other = tiny(layers=1), tiny(layers=1)
    flag_gems.patch(model, unpad=True)
    inputs = unlabelled()
    kept = inputs["attention_mask"].bool()
    torch.testing.assert_close(
        model(**inputs).logits[kept], other(**inputs).logits[kept], rtol=1e-3, atol=1e-4
    )
    assert outcomes() == {SKIPPED: 1}


def test_any_other_value_is_refused():
    with pytest.raises(ValueError, match="unpad is 'yes'; it must be None, True or False"):
        flag_gems.enable(unpad="yes")
    with pytest.raises(ValueError, match="unpad is 1; it must be"):
        flag_gems.patch(nn.Linear(1, 1), unpad=1)
