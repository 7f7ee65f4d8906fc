"""A script's patches, hooks and modes run on the paths that fuse without a captured graph's guards."""

import contextlib
import copy
import functools
import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import activations, masking_utils
from transformers.integrations import moe, sdpa_attention
from transformers.loss import loss_utils

import flag_gems
from flag_gems.fusion import bypass
from flag_gems.runtime.calls import FallbackError
from tests.harness import running_as
from tests.models import step, tiny, tokens

IDS = tokens(length=20)
PADDED = {"attention_mask": (torch.arange(20) < torch.tensor([[20], [14]])).to(IDS), "use_cache": False}
OPS = ("attention", "fused_experts", "cross_entropy", "rms_norm")


def halving(owner, name):
    """Under the original's name and module, as a careful script's wrapper is."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(original)(lambda *a, **k: original(*a, **k) / 2))


class Halving(TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result / 2 if function is self.function else result


def rolled_chunks():
    chunk = torch.Tensor.chunk
    return mock.patch.object(torch.Tensor, "chunk", lambda x, *a, **k: chunk(x, *a, **k)[::-1])


def nothing_is_padding():
    return mock.patch.object(masking_utils, "prepare_padding_mask", lambda mask, *_: torch.ones_like(mask))


ATTENTION, EXPERTS, LOSS = "programmable_attention", "fused_experts", "cross_entropy"
CHANGES = {
    "sdpa": (ATTENTION, lambda: halving(F, "scaled_dot_product_attention")),
    "repeat_kv": (ATTENTION, lambda: halving(sdpa_attention, "repeat_kv")),
    "mode on sdpa": (ATTENTION, lambda: Halving(F.scaled_dot_product_attention)),
    "padding": (ATTENTION, nothing_is_padding),
    "causality": (
        ATTENTION,
        lambda: mock.patch.object(masking_utils, "causal_mask_function", lambda b, h, q, k: k <= q + 3),
    ),
    "silu": (EXPERTS, lambda: halving(F, "silu")),
    "another of PyTorch's": (EXPERTS, lambda: mock.patch.object(F, "silu", F.relu)),
    "activation's class": (EXPERTS, lambda: halving(activations.SiLUActivation, "forward")),
    "activation's call": (EXPERTS, lambda: halving(activations.SiLUActivation, "__call__")),
    "helper of a helper": (EXPERTS, lambda: halving(moe, "_grouped_mm")),
    "method": (EXPERTS, rolled_chunks),
    "mode on silu": (EXPERTS, lambda: Halving(F.silu)),
    "cross_entropy": (LOSS, lambda: halving(F, "cross_entropy")),
    "loss's helper": (LOSS, lambda: halving(loss_utils, "fixed_cross_entropy")),
    "linear's call": (LOSS, lambda: halving(nn.Linear, "__call__")),
}


@functools.cache
def mixtral(way):
    model = tiny("mixtral", layers=1)
    layer = model.model.layers[0]
    if way == "hooked":  # No graph can call a child that writes to its input.
        layer.self_attn.q_proj.register_forward_pre_hook(lambda module, args: args[0].mul_(1))
        layer.mlp.experts.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("way", "name"),
    [*(("hooked", x) for x in CHANGES), *(("captured", x) for x in ("sdpa", "silu", "helper of a helper"))],
)
def test_a_change_made_between_steps_counts_for_as_long_as_it_lasts(way, name):
    model, (op, change) = mixtral(way), CHANGES[name]
    plain = step(model, IDS, **PADDED)
    with change():
        wanted = step(model, IDS, **PADDED)
    assert not torch.allclose(plain[1], wanted[1], rtol=1e-3)
    with running_as(ops=["rms_norm", "attention" if op == ATTENTION else op], strict=False):
        for scope, right, is_fused in [(contextlib.nullcontext, plain, True), (change, wanted, False)] * 2:
            flag_gems.reset_stats()
            with scope(), torch.no_grad():
                loss = model(IDS, labels=IDS, **PADDED).loss
            torch.testing.assert_close(loss, right[1], rtol=1e-4, atol=0)
            if is_fused or way == "hooked":
                assert bool(flag_gems.stats()[op].triton) == is_fused


def test_a_refusal_names_the_patch():
    with running_as(ops=OPS, strict=False), halving(F, "silu"), halving(sdpa_attention, "repeat_kv"):
        mixtral("hooked")(IDS, **PADDED)
    assert flag_gems.stats()[EXPERTS].reasons == {"torch.nn.functional.silu is patched": 1}
    assert flag_gems.stats()[ATTENTION].reasons == {f"{sdpa_attention.__name__}.repeat_kv is patched": 1}


def test_a_method_borrowed_from_another_class_is_a_patch():
    assert bypass.why_not(modules=[nn.SiLU()]) is None
    with mock.patch.object(nn.SiLU, "forward", nn.ReLU.forward):
        assert bypass.why_not(modules=[nn.SiLU()]) == "SiLU.forward is patched"
    with mock.patch.object(nn.Module, "__call__", lambda *_: None):
        assert bypass.why_not_anywhere() == "Module.__call__ is patched"
    assert bypass.why_not_anywhere() is None


def test_a_patch_is_not_kept_alive():
    with halving(F, "silu") as patch:
        assert bypass.why_not(modules=[nn.SiLU()])
    gone = weakref.ref(patch)
    del patch
    gc.collect()
    assert gone() is None


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no such function")
def test_linear_cross_entropy_runs_a_patched_linear():
    x, weight, target = torch.randn(6, 4).to(IDS.device), torch.randn(96, 4).to(IDS.device), IDS[0, :6]
    with halving(F, "linear"):
        wanted = F.linear_cross_entropy(x, weight, target)
        with running_as(ops=[LOSS]):
            assert F.linear_cross_entropy(x, weight, target) == wanted


@pytest.mark.parametrize(
    ("owner", "name", "op", "other"),
    [
        (moe, "_default_apply_gate", EXPERTS, ATTENTION),
        (masking_utils, "packed_sequence_mask_function", ATTENTION, EXPERTS),
    ],
)
def test_a_name_that_transformers_lacks_turns_off_its_feature_alone(owner, name, op, other, monkeypatch):
    model = mixtral("hooked")
    wanted = step(model, IDS, **PADDED)
    monkeypatch.delattr(owner, name)
    with warnings.catch_warnings(record=True) as caught, running_as(ops=OPS, strict=False):
        warnings.simplefilter("always")
        model(IDS), tiny("mixtral", layers=1)(IDS)
        torch.testing.assert_close(step(model, IDS, **PADDED), wanted, rtol=2e-4, atol=2e-5)
    (warning,) = (str(x.message) for x in caught if "flag_gems" in str(x.message))
    assert warning.endswith(f"has no {owner.__name__}.{name}")
    assert not flag_gems.stats()[op].triton and flag_gems.stats()[other].triton
    with running_as(ops=OPS), pytest.raises(FallbackError, match=name):
        model(IDS)


def test_experts_with_an_option_that_we_do_not_know_are_left_alone(monkeypatch):
    source = "def grouped_mm_experts_forward(self, x, *routing): return x * self.hidden_dim"
    monkeypatch.setattr(moe, "grouped_mm_experts_forward", None)
    exec(source, vars(moe))
    with running_as(ops=OPS, strict=False), pytest.warns(UserWarning, match="do not know: hidden_dim"):
        mixtral("hooked")(IDS)
    assert not flag_gems.stats()[EXPERTS].triton


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize(
    ("way", "name"), [("hooked", "silu"), ("hooked", "scaled_dot_product_attention"), ("captured", "silu")]
)
def test_a_patch_that_comes_or_goes_does_not_upset_recomputation(way, name, when):
    def watching(now):
        return mock.patch.object(F, name, wraps=getattr(F, name)) if now == when else contextlib.nullcontext()

    model = copy.deepcopy(mixtral(way))
    wanted = step(model, IDS, **PADDED)[2:]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with running_as(ops=OPS, strict=False):
        model(IDS, **PADDED)
        with watching("forward"):
            loss = model(IDS, labels=IDS, **PADDED).loss
        with watching("backward"):
            got = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(got, wanted, rtol=2e-4, atol=2e-5)
