"""`report()` counts what ran, and says what to change where nothing did."""

import gc
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flag_gems
from flag_gems.fusion import account
from flag_gems.fusion.transformers.loss_fusion import DESCRIPTION
from tests.families.tiny import tiny_model
from tests.harness import DEVICE, Tensors, running_as
from tests.models import tiny, tokens


def printed(monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    flag_gems.report(file := io.StringIO())
    return " ".join(file.getvalue().split())


def test_a_freed_model_is_still_reported_with_a_reason_for_its_loss(monkeypatch):
    with running_as(ops=["cross_entropy", "rms_norm"]):
        tiny(layers=1)(tokens())
    gc.collect()
    text = printed(monkeypatch)
    assert "RMSNorm 3 of 3" in text
    assert f"{DESCRIPTION} 0 of 1 pass `labels=` to fuse the loss (1, such as LlamaForCausalLM)" in text
    flag_gems.reset_stats()
    assert "RMSNorm" not in printed(monkeypatch)


def test_a_loss_that_held_its_logits_is_not_called_fused():
    model = tiny(layers=0)
    with running_as(ops=["cross_entropy"]):
        with torch.no_grad():
            model(tokens(), labels=tokens())
        assert account.summary().sites[DESCRIPTION] == {"with no gradient, the logits are returned": 1}
        model(tokens(), labels=tokens())
        assert account.summary().sites[DESCRIPTION] == {None: 1}
        for _ in range(5):
            model(tokens(), labels=tokens()).logits.sum()
    assert ["reads `logits`" in reason for reason in account.summary().sites[DESCRIPTION]] == [True]


def test_replicas_of_data_parallel_count_as_their_model():
    model = tiny(layers=0)
    with running_as(ops=["cross_entropy"]):
        model(tokens(), labels=tokens())
        for _ in range(3):
            model._replicate_for_data_parallel()(tokens(), labels=tokens())
    gc.collect()
    assert account.summary().sites[DESCRIPTION] == {None: 1}


def test_a_layer_that_runs_its_own_code_counts_the_sites_of_a_captured_one():
    model = tiny(layers=2)
    model.model.layers[1].input_layernorm.compile(backend="eager")
    with running_as(ops=["rms_norm", "gated"]):
        model(tokens())
    reason, sites = "a part of it is compiled", account.summary().sites
    assert sites["residual add with its norm"] == {None: 1, reason: 1}
    assert (sites["RMSNorm"], sites["gated activation"]) == ({None: 4, reason: 1}, {None: 2})


@pytest.mark.parametrize("family", ["falcon_h1", "bamba"])
def test_a_hybrid_whose_cache_is_in_the_way_is_told_to_drop_it(family):
    with running_as(ops=["gated"]):
        tiny_model(family).to(DEVICE)(tokens(), use_cache=True)
    reasons = [reason for kind, reason in account.summary().uncaptured if kind.endswith("Mixer")]
    assert reasons and all("pass `use_cache=False`" in x for x in reasons)


def test_a_model_whose_flags_change_before_its_wrapper_first_runs_is_still_captured():
    """As in GRPO, which generates from the base model with checkpointing off."""
    inner = Branching(False).to(DEVICE)
    with running_as(ops=["gated"]):
        inner(Tensors()(3, 8))
        inner.is_checkpointed = True
        flag_gems.reset_stats()
        nn.Sequential(inner)(Tensors()(3, 8))
    assert flag_gems.stats()["gated"].triton == 1 and not account.summary().uncaptured


def test_a_dry_run_is_not_counted():
    assert flag_gems.patch(nn.ModuleList([Branching(False).to(DEVICE)])).changed
    gc.collect()
    assert not account.summary().sites


class Branching(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.branches, self.gate = branches, nn.Linear(8, 8)

    def forward(self, x):
        if self.branches and x.sum() > 0:
            x = -x
        return F.silu(self.gate(x)) * x


def test_a_layer_that_cannot_be_traced_is_named_with_its_line(monkeypatch):
    model = nn.Sequential(nn.Sequential(Branching(True))).to(DEVICE)
    with running_as(ops=["gated"]):
        model(Tensors()(3, 8))
    line = Branching.forward.__code__.co_firstlineno + 1
    assert f"it reads a tensor's values on the host, at test_report.py:{line} (such as 0.0)" in printed(
        monkeypatch
    )


def test_a_4d_mask_is_told_to_be_2d():
    mask = torch.ones(2, 1, 12, 12, dtype=torch.bool, device=DEVICE).tril()
    with flag_gems.use_gems(include=["attention", "rope"]):
        tiny(layers=1)(tokens(), attention_mask=mask)
    assert any("pass the 2-D mask" in x for x in flag_gems.stats()["programmable_attention"].reasons)
