"""transformers' mixtures of experts reach the fused op."""

import contextlib
from unittest import mock

import pytest
import torch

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


def test_a_call_that_the_op_declines_runs_transformers_code():
    with mock.patch.object(experts, "attempt", return_value=None) as attempt:
        assert_stocks(tiny("mixtral"))
    assert attempt.call_count == 2


def test_a_gate_of_the_scripts_own_runs():
    model = tiny("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts.act_fn = torch.nn.Tanh()
    assert_stocks(model)
    assert not flag_gems.stats()["fused_experts"].triton
