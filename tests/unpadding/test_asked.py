"""`unpad=True` extends the skipping to calls with no labels, and `unpad=False` turns it off."""

import io
import sys

import pytest
import torch
import transformers
from torch import nn

import flag_gems
from flag_gems.cli.main import main
from flag_gems.fusion import choices
from flag_gems.fusion.unpadding.models import UNLABELLED, UNWANTED
from tests.harness import DEVICE
from tests.models import tiny
from tests.unpadding.scripts import OPS, SKIPPED, assert_as_stock, batch, gradients, outcomes, training


def unlabelled(side="right"):
    return {name: x for name, x in batch(side=side).items() if name != "labels"}


def built(auto, config):
    torch.manual_seed(0)
    return auto.from_config(config).to(DEVICE).train()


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
    assert assert_as_stock(training(lambda _: batch(side="left")), is_watched=True, unpad=True) == {
        SKIPPED: 1
    }


def test_a_reward_model():
    def script(model):
        inputs = unlabelled()
        inputs["input_ids"] *= inputs["attention_mask"]
        yield (rewards := model(**inputs).logits)
        rewards.square().sum().backward()
        yield from gradients(model)

    model = built(transformers.AutoModelForSequenceClassification, tiny(layers=1).config)
    assert assert_as_stock(script, model, unpad=True) == {SKIPPED: 1}


@pytest.mark.parametrize("family", ["bert", pytest.param("modernbert", marks=pytest.mark.slow)])
def test_an_encoder_that_embeds(family):
    def script(model):
        inputs = unlabelled("inside")
        outputs, mask = model(**inputs), inputs["attention_mask"][..., None]
        yield (mean := (outputs.last_hidden_state * mask).sum(1) / mask.sum(1))
        yield outputs.get("pooler_output")
        mean.square().sum().backward()
        yield from gradients(model)

    window = {
        "local_attention": 8,
        "layer_types": ["sliding_attention"],
        "cls_token_id": 1,
        "sep_token_id": 2,
    }
    config = tiny("bert", layers=1).config
    if family == "modernbert":
        names = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
        config = transformers.ModernBertConfig(
            **{name: getattr(config, name) for name in names} | tokens | window
        )
    assert assert_as_stock(script, built(transformers.AutoModel, config), unpad=True) == {SKIPPED: 1}


def test_a_prompts_prefill():
    def script(model):
        options = {
            "max_new_tokens": 3,
            "do_sample": False,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        with torch.inference_mode():
            yield from model.eval().generate(**unlabelled("left"), **options).logits

    assert assert_as_stock(script, unpad=True) == {SKIPPED: 1}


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


def test_patch_takes_it_for_one_model(monkeypatch):
    model, other = tiny(layers=1), tiny(layers=1)
    monkeypatch.setattr(choices, "OPS", frozenset(OPS))
    flag_gems.patch(model, unpad=True)
    inputs = unlabelled()
    kept = inputs["attention_mask"].bool()
    torch.testing.assert_close(
        model(**inputs).logits[kept], other(**inputs).logits[kept], rtol=1e-3, atol=1e-4
    )
    assert outcomes() == {SKIPPED: 1}


@pytest.mark.parametrize(("options", "wanted"), [([], None), (["--unpad"], True), (["--no-unpad"], False)])
def test_flaggems_run_takes_it(options, wanted, tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(
        f"from flag_gems.fusion import choices\nassert choices.unpad is {wanted}"
    )
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    assert main(["run", *options, str(script)]) == 0


def test_any_other_value_is_refused():
    with pytest.raises(ValueError, match="unpad is 'yes'; it must be None, True or False"):
        flag_gems.enable(unpad="yes")
    with pytest.raises(ValueError, match="unpad is 1; it must be"):
        flag_gems.patch(nn.Linear(1, 1), unpad=1)
