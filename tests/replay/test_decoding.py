"""`generate()` from one graph gives stock's tokens and logits."""

import contextlib
import functools

import pytest
import torch
import transformers

import flag_gems
from flag_gems.fusion.replay import decoding, passes, pool
from tests.fusion.test_post_training import trained
from tests.fusion.test_quantized_layers import qlora
from tests.harness import DEVICE
from tests.models import tiny, tokens
from tests.replay import scripts
from tests.replay.scripts import FUSED, OPS, loss_of, update, with_lora

assert_as_stock = functools.partial(scripts.assert_as_stock, kinds="generate")
outcomes = functools.partial(scripts.outcomes, "generate")


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(decoding, "_SLOTS", 8)


def generated(model, count=8, seed=1, **options):
    """From a left-padded batch."""
    ids = tokens(2, 6, seed)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    lengths = {"max_new_tokens": count, "min_new_tokens": count}
    output = model.generate(
        input_ids=ids,
        attention_mask=mask,
        return_dict_in_generate=True,
        output_logits=True,
        **lengths | options,
    )
    yield from (output.sequences, torch.stack(output.logits))
    filled = next(x for x in output.values() if hasattr(x, "layers"))
    yield from (layer.keys[1] for layer in filled.layers)


def test_tokens_come_from_our_kernels_in_one_graph_as_the_cache_grows():
    counts = assert_as_stock(lambda model: generated(model, 24), tiny().eval(), (*FUSED, "attention"))
    assert counts["replayed"] >= 18
    ran = flag_gems.stats()
    assert all(ran[op].triton >= 2 * 18 for op in ("rope", "gated", "rms_norm", "programmable_attention"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 4}),
        ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
def test_windows(family, settings):
    assert assert_as_stock(generated, tiny(family, **settings).eval())["replayed"] >= 4


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.tokens = []

    def put(self, value):
        self.tokens.append(value)

    def end(self):
        pass


def test_sampling_with_a_processor_a_criterion_and_a_streamer():
    def script(model):
        yield from generated(
            model,
            12,
            do_sample=True,
            top_k=20,
            repetition_penalty=1.2,
            logits_processor=[lambda ids, scores: scores * 1.5],
            stopping_criteria=[
                lambda ids, scores, **_: ids.new_full(ids.shape[:1], ids.shape[1] > 14).bool()
            ],
            streamer=(streamer := Collector()),
        )
        yield from streamer.tokens

    assert assert_as_stock(script, tiny().eval())["replayed"] >= 4


@pytest.mark.slow
def test_one_graph_serves_lora_whose_weights_change_between_calls(monkeypatch):
    graphs, record = [], pool.Pool.record
    monkeypatch.setattr(pool.Pool, "record", lambda *args: graphs.append(1) or record(*args))
    monkeypatch.setattr(passes, "record_forward", None)
    monkeypatch.setattr(decoding.state, "patience", 100)

    def script(model):
        for step in range(3):
            yield from generated(model.eval(), 6, step)
            loss_of(model.train(), step).backward()
            yield from update(model)
        with model.disable_adapter():
            yield from generated(model.eval(), 6)

    assert assert_as_stock(script, with_lora(tiny(layers=1)))["replayed"] >= 2 + 5 + 5 + 4
    assert len(graphs) == 2


def test_qlora_whose_scales_are_replaced_between_calls(tmp_path):
    def script(model):
        yield from generated(model, 6)
        scales = model.get_submodule("base_model.model.model.layers.1.mlp.up_proj").weight.quant_state.state2
        yield (old := scales.absmax)
        scales.absmax = old * 2
        yield from generated(model, 6)

    counts = assert_as_stock(script, qlora(4, torch.float32, tmp_path))
    assert counts["replayed"] >= 2 + 4, counts


def test_a_model_that_was_asked_for_its_hidden_states():
    def script(model):
        yield from model(tokens(), output_hidden_states=True).hidden_states
        yield from generated(model, 6)

    assert assert_as_stock(script, tiny(layers=1).eval())["replayed"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_forward_that_accelerate_has_wrapped_in_autocast_sees_new_weights(is_nested):
    from accelerate.utils import convert_outputs_to_fp32

    def script(model):
        model.forward = convert_outputs_to_fp32(torch.autocast(DEVICE, torch.bfloat16)(model.forward))
        for step in range(2):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=is_nested):
                yield from generated(model, 5, step, sequence_bias=[[[7], 100.0]])
            with torch.no_grad():
                model.lm_head.weight.neg_()

    assert assert_as_stock(script, tiny(layers=1).eval(), tolerance=0.03)["replayed"] >= 1 + 4


def test_a_forward_of_the_scripts_own_runs_for_each_token():
    def script(model):
        model.forward = functools.wraps(forward := model.forward)(lambda **inputs: forward(**inputs))
        yield from generated(model, 5)

    counts = assert_as_stock(script, tiny(layers=1).eval())
    assert counts["its LlamaForCausalLM has a forward of its own"] and not counts["replayed"]


@pytest.mark.parametrize("change", ["hook", "attribute"])
def test_a_change_in_the_middle_of_a_generation_takes_effect(change):
    def script(model):
        def changing(ids, scores):
            if ids.shape[1] == 12 and change == "hook":
                model.model.norm.register_forward_hook(lambda module, args, result: -result)
            elif ids.shape[1] == 12:
                model.model.norm.variance_epsilon = 1.0
            return scores

        return generated(model, 10, logits_processor=[changing])

    assert assert_as_stock(script, tiny().eval())["replayed"]


def test_a_generation_inside_another_of_the_same_model():
    def script(model):
        inner = []

        def generating(ids, scores):
            inner.extend(generated(model, 3, 5) if ids.shape[1] in (6, 12) else ())
            return scores

        yield from generated(model, logits_processor=[generating])
        yield from inner

    counts = assert_as_stock(script, tiny(layers=1).eval())
    assert counts["replayed"] and counts["another generation of this model is under way"] == 2


REFUSED = {
    "it is given a cache": lambda: {"past_key_values": transformers.DynamicCache()},
    "it returns attentions or hidden states": lambda: {"output_hidden_states": True},
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_replay_says_why(reason):
    counts = assert_as_stock(lambda model: generated(model, 4, **REFUSED[reason]()), tiny(layers=1).eval())
    assert counts[reason] and not counts["replayed"]


def test_a_model_that_reads_from_the_device_or_draws_decodes_eagerly():
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    counts = assert_as_stock(generated, tiny(layers=1, rope_parameters=dynamic).eval())
    assert counts["it exchanges data with the host, which a graph cannot record"]
    flag_gems.reset_stats()
    counts = assert_as_stock(generated, tiny(layers=1, attention_dropout=0.5))
    assert counts["its model draws random numbers"] and not counts["replayed"]


@pytest.mark.parametrize(("count", "sure", "is_replayed"), [(6, 6, False), (16, 0, False), (16, 16, True)])
def test_by_default_it_records_only_what_it_can_pay_for_and_fuses_later(count, sure, is_replayed):
    model = tiny(layers=1).eval()
    flag_gems.enable(unused=[x for x in flag_gems.ops.catalog.OPS if x not in OPS], replay=True)
    list(generated(model, count, min_new_tokens=sure))
    assert bool(outcomes()["replayed"]) == is_replayed


@pytest.mark.slow
def test_trls_grpo_decodes_from_one_graph(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    graphs, record = [], pool.Pool.record
    monkeypatch.setattr(pool.Pool, "record", lambda *args: graphs.append(1) or record(*args))
    monkeypatch.setattr(decoding.state, "patience", 100)
    monkeypatch.setattr(decoding, "_SLOTS", 64)
    _, wanted = trained("GRPO", tmp_path, contextlib.nullcontext())
    _, got = trained("GRPO", tmp_path, scripts.replaying())
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5)
    assert outcomes()["replayed"] == 3 and len(graphs) == 1
