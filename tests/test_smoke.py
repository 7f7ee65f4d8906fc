"""What must hold on every torch that backends.yaml pins. tools/smoke_pinned_torches.py runs it on each."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.fusion import account
from flag_gems.runtime import stats
from tests.harness import Tensors, interpreter_only
from tests.models import step, tiny, tokens, train

IDS = tokens(length=20)
LOSS = "output layer with cross-entropy"


def assert_ran(*ops):
    assert [op for op in ops if not flag_gems.stats()[op].triton] == []


def assert_fused(*fusions):
    summary = account.summary()
    assert [(kind, why) for kind, why in summary.uncaptured if kind.endswith("DecoderLayer")] == []
    assert {name: set(summary.sites.get(name, ())) for name in fusions} == {name: {None} for name in fusions}


@interpreter_only
def test_plain_enable_fuses_a_llama_and_trains_it_to_stocks_losses():
    model, batches = tiny(layers=1), [{"input_ids": IDS, "labels": IDS}] * 2
    wanted = train(copy.deepcopy(model), batches)
    flag_gems.enable()
    assert train(model, batches) == pytest.approx(wanted, rel=1e-4)
    assert_fused("RMSNorm", "RoPE", "gated activation", LOSS)
    assert_ran("rms_norm", "rope", "gated", "attention", "attention_backward", "cross_entropy", "adam_step")
    flag_gems.report(printed := io.StringIO())
    assert "gated activation" in printed.getvalue()


def test_a_checkpointed_mixtral_with_padding_has_stocks_gradients():
    model, mask = tiny("mixtral", layers=1), torch.ones_like(IDS)
    mask[0, 15:] = 0
    model.gradient_checkpointing_enable({"use_reentrant": False})
    wanted = step(model, IDS, attention_mask=mask, use_cache=False)
    with flag_gems.use_gems(include=["attention", "fused_experts", "rms_norm"], strict=True):
        got = step(model, IDS, attention_mask=mask, use_cache=False)
    torch.testing.assert_close(got, wanted, rtol=2e-4, atol=2e-5)
    assert_fused("experts", "RMSNorm")
    assert_ran("fused_experts", "programmable_attention_backward")


def test_aten_calls_run_on_triton_or_fall_back_and_disable_gives_them_back():
    x = Tensors()(8, 8)

    def results():
        return x @ x, x * 0.5, F.rms_norm(x, (8,)), F.rms_norm(x.double(), (8,)), x.cfloat() @ x.cfloat()

    wanted = results()
    flag_gems.enable(policy="triton")
    got = results()
    flag_gems.disable()
    torch.testing.assert_close(got, wanted)
    assert_ran("rms_norm", *(["mm", "mul"] if torch.__version__ >= "2.9" else []))
    flag_gems.reset_stats()
    results()
    assert not flag_gems.stats()


def test_what_this_torch_lacks_costs_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            flag_gems.enable(strict=True)
    assert len(caught) == len(stats.turned_off) == (torch.__version__ < "2.10")


def test_every_public_name_loads_and_a_function_needs_no_enable():
    for module in (flag_gems, flag_gems.ops, flag_gems.fused, flag_gems.modules):
        for name in dir(module):
            getattr(module, name)
    x = Tensors()(8, 8)
    torch.testing.assert_close(flag_gems.mm(x, x), x @ x)
    assert_ran("mm")
