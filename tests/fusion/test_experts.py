"""transformers' mixtures of experts reach the fused op."""

import contextlib
import functools
import types
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize
from transformers.integrations import moe

import flag_gems
from flag_gems.fusion import account
from flag_gems.fusion.transformers import adapter, experts
from flag_gems.ops.moe.reference import Gate
from tests.harness import DEVICE, running_as
from tests.models import assert_as_accurate_as_stock, step, tiny, tokens

OPS = ("fused_experts", "rms_norm")


def gpt_oss(layers=2):
    """Its biases are not zero, and its clamps bite."""
    model = tiny("gpt_oss", layers=layers, intermediate_size=16, num_local_experts=4)
    for layer in model.model.layers:
        own = layer.mlp.experts
        own.limit, own.gate_up_proj_bias.data, own.down_proj_bias.data = (
            0.75,
            *(torch.randn_like(x) / 2 for x in (own.gate_up_proj_bias, own.down_proj_bias)),
        )
    return model


def assert_stocks(model):
    def run(scope):
        with scope:
            return step(model, tokens())

    torch.testing.assert_close(run(running_as(ops=OPS)), run(contextlib.nullcontext()), rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("way", ["captured", "hooked", "reentrant"])
def test_training_is_stocks(family, way):
    model = gpt_oss() if family == "gpt_oss" else tiny(family)
    if way == "reentrant":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    for layer in model.model.layers if way == "hooked" else ():
        layer.mlp.experts.register_forward_hook(lambda *_: None)
    assert_stocks(model)
    assert flag_gems.stats()[f"{'biased' if family == 'gpt_oss' else 'trained'}_experts_backward"].triton == 2
    assert account.summary().sites["experts"] == {None: 2}


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return weight * 2


@pytest.mark.parametrize("hooked", [False, True], ids=["captured", "hooked"])
@pytest.mark.parametrize("weights", ["shared", "parametrized"])
def test_a_call_that_the_op_declines_runs_transformers_code_on_that_layers_weights(weights, hooked):
    model = tiny("mixtral")
    first, second = (layer.mlp.experts for layer in model.model.layers)
    if weights == "shared":
        second.gate_up_proj = first.gate_up_proj
    for layer in (first, second):
        if weights == "parametrized":
            parametrize.register_parametrization(layer, "gate_up_proj", Doubled())
        if hooked:
            layer.register_forward_hook(lambda *_: None)
    with mock.patch.object(experts, "_fused", return_value=None) as declined:
        assert_stocks(model)
    assert declined.call_count >= 2


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "swish"])
def test_each_activation_is_fused_and_falls_back_to_itself(activation):
    model = tiny("mixtral", layers=1, hidden_act=activation)
    assert_stocks(model)
    assert account.summary().sites["experts"] == {None: 1}
    with mock.patch.object(experts, "_fused", return_value=None):
        assert_stocks(model)


def test_a_gate_of_the_scripts_own_runs():
    model = tiny("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts.act_fn = torch.nn.Tanh()
    assert_stocks(model)
    assert not flag_gems.stats()["fused_experts"].triton
    assert account.summary().sites["experts"] == {"no kernel for the experts' activation": 2}


def test_biased_experts_fall_back_to_their_own_gate():
    with mock.patch.object(experts, "_fused", return_value=None) as declined:
        assert_stocks(gpt_oss(layers=1))
    assert declined.called


@pytest.mark.parametrize("name", adapter.CLAMPED_GATES)
def test_each_clamped_gate_is_the_one_that_transformers_computes(name):
    known, both = adapter.CLAMPED_GATES[name], torch.linspace(-4, 4, 64).flip(0).view(8, 8).T
    pytest.importorskip(f"transformers.models.{known.module}.modeling_{known.module}")
    gate = adapter.clamped_gate(name)
    assert adapter.name_of_clamped_gate(gate) == name
    wanted = gate(types.SimpleNamespace(**{known.slope: 1.5, known.limit: 2.0}), both)
    torch.testing.assert_close(Gate("silu", known.is_interleaved, 1.5, 2.0).forward(both), wanted)


def test_fp16_layers_are_captured_where_transformers_would_ask_about_the_device():
    model = tiny("mixtral", torch.float16, layers=1)
    strategy = {DEVICE: functools.cache(lambda device: (3e12, True))}
    with mock.patch.dict(getattr(moe, "_DEVICE_STRATEGIES", {}), strategy):
        assert_as_accurate_as_stock(model, tokens(), ours=running_as(ops=OPS))
    assert (account.summary().sites["experts"], account.summary().uncaptured) == ({None: 1}, {})


def test_another_implementation_is_named_in_the_report():
    model = tiny("mixtral", layers=1)
    model.set_experts_implementation("eager")
    with running_as(ops=["fused_experts"]), torch.no_grad():
        model(tokens())
    assert account.summary().sites["experts"] == {"experts_implementation is 'eager'; use 'grouped_mm'": 1}
