"""transformers' mixtures of experts reach the fused op."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize

import flag_gems
from flag_gems.fusion import account
from flag_gems.fusion.transformers import experts
from tests.harness import running_as
from tests.models import step, tiny, tokens

OPS = ("fused_experts", "rms_norm")


def assert_stocks(model):
    def run(scope):
        with scope:
            return step(model, tokens())

    torch.testing.assert_close(run(running_as(ops=OPS)), run(contextlib.nullcontext()), rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("way", ["captured", "hooked", "reentrant"])
def test_training_is_stocks(family, way):
    model = tiny(family)
    if way == "reentrant":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    for layer in model.model.layers if way == "hooked" else ():
        layer.mlp.experts.register_forward_hook(lambda *_: None)
    assert_stocks(model)
    assert flag_gems.stats()["trained_experts_backward"].triton == 2
    assert account.summary().sites.get("experts") == (None if way == "hooked" else {None: 2})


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
