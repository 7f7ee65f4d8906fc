import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import flag_gems
from tests.harness import DEVICE, Tensors
from tests.models import step, tiny, tokens


def test_one_model_is_patched_and_its_neighbour_is_not():
    model, neighbour = tiny(layers=1), tiny(layers=1)
    keys = list(model.state_dict())
    report = flag_gems.patch(model)
    assert report.changed == {
        "": "output layer with cross-entropy",
        "model.layers.0": "residual add with its norm",
        "model.layers.0.self_attn": "RoPE",
        "model.layers.0.self_attn.v_proj": "projections of one input",
        "model.layers.0.mlp": "gated activation",
        "model.layers.0.mlp.up_proj": "projections of one input",
        "model.layers.0.input_layernorm": "RMSNorm",
        "model.layers.0.post_attention_layernorm": "RMSNorm",
        "model.norm": "RMSNorm",
    }
    assert report.left == {"model.rotary_emb": "it is not a layer that we know"}
    assert list(model.state_dict()) == keys
    wanted = step(neighbour, tokens())
    assert not flag_gems.stats()
    torch.testing.assert_close(step(model, tokens()), wanted, rtol=1e-4, atol=1e-5)
    assert all(flag_gems.stats()[op].triton for op in ("rms_norm", "rope", "gated", "cross_entropy_in_place"))


def test_a_patch_reaches_experts_and_windows_and_no_neighbours():
    model, neighbour = (tiny("mixtral", layers=1, sliding_window=4) for _ in range(2))
    report = flag_gems.patch(model)
    assert report.changed["model.layers.0.mlp.experts"] == "experts"
    flag_gems.disable()
    wanted = step(neighbour, tokens(length=20))
    assert not flag_gems.stats()
    torch.testing.assert_close(step(model, tokens(length=20)), wanted, rtol=2e-4, atol=2e-5)
    assert [flag_gems.stats()[op].triton for op in ("fused_experts", "programmable_attention")] == [1, 1]


def test_a_patch_outlives_disable_and_deepcopy_and_is_not_saved(tmp_path):
    model = tiny(layers=1)
    flag_gems.patch(model)
    with flag_gems.use_gems():
        pass
    twin = copy.deepcopy(model)
    step(twin, tokens())
    assert flag_gems.stats()["gated"].triton == 1
    assert all(x.grad is None for x in model.parameters())
    torch.save(model, io.BytesIO())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    step(loaded, tokens())
    assert flag_gems.stats()["gated"].triton == 1


@pytest.mark.parametrize("family", ["granite", "cohere", "olmo2", "glm", "t5"])
def test_any_family_is_patched(family):
    model, ids = tiny(family, layers=1), tokens()
    wanted = step(model, ids)
    report = flag_gems.patch(model)
    torch.testing.assert_close(step(model, ids), wanted, rtol=1e-4, atol=2e-5)
    assert flag_gems.stats()["cross_entropy_in_place"].triton == 1
    if family != "t5":
        assert report.changed["model.layers.0.self_attn"] == "RoPE"


def test_reasons_name_what_is_in_the_way():
    model = tiny(layers=1, hidden_act="relu")
    model.model.layers[0].post_attention_layernorm.register_forward_hook(lambda *_: None)
    model.lm_head = nn.Sequential(model.lm_head)
    report = flag_gems.patch(model)
    foreseen = report.changed, report.left
    step(model, tokens())
    assert (report.changed, report.left) == foreseen
    assert "model.layers.0.mlp" not in report.changed
    assert report.left["model.layers.0"] == "its post_attention_layernorm has hooks"
    assert report.left[""] == "its output layer is not nn.Linear, bare or with LoRA, but holds a Sequential"


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not str"):
        flag_gems.patch("llama")
    for call in (flag_gems.enable, functools.partial(flag_gems.patch, nn.ReLU())):
        with pytest.raises(ValueError, match="fused_loss is 'yes'"):
            call(fused_loss="yes")


class ClampedNorm(modeling_llama.LlamaRMSNorm):
    """Equal to Llama's, bit for bit, on any input that a test would try."""

    def forward(self, x):
        return super().forward(x).clamp(max=1e9)


class ClampedSilu(nn.Module):
    def forward(self, x):
        return F.silu(x.clamp(max=7))


class Gated(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.a, self.b, self.opens = nn.Linear(8, 8), nn.Linear(8, 8), activation

    def forward(self, x):
        return self.b(x) * self.opens(self.a(x))


class GateUsedTwice(Gated):
    def forward(self, x):
        opened = self.opens(self.a(x))
        return self.b(x) * opened + opened


def test_a_layer_is_known_by_what_it_computes_and_not_by_its_name_or_its_values():
    layers = nn.ModuleDict(
        {
            "norm": ClampedNorm(8),
            "clamped": Gated(ClampedSilu()),
            "twice": GateUsedTwice(nn.SiLU()),
            "plain": Gated(nn.GELU("tanh")),
        }
    )
    x = Tensors()(3, 8, scale=1e3)
    wanted = [layer(x) for layer in layers.to(DEVICE).values()]
    assert flag_gems.patch(layers).changed == {
        "norm": "RMSNorm",
        "clamped": "gated activation",
        "plain": "gated activation",
    } | dict.fromkeys(["clamped.a", "plain.a", "twice.b"], "projections of one input")
    torch.testing.assert_close([layer(x) for layer in layers.values()], wanted)
    assert [flag_gems.stats()[op].triton for op in ("rms_norm", "gated", "clamped_gated")] == [1, 1, 1]


class SometimesScaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x, scale=None):
        mixed = self.mixer(x)
        return self.norm(x + (mixed if scale is None else torch.sin(mixed * scale)[:, :]))


@pytest.mark.parametrize("scale", [None, 2.0])
def test_a_branch_that_the_dry_run_did_not_take_is_right(scale):
    layer, x = SometimesScaled().to(DEVICE), Tensors()(3, 8)
    wanted = layer(x, scale)
    assert flag_gems.patch(layer).changed == {"": "residual add with its norm", "norm": "LayerNorm"}
    torch.testing.assert_close(layer(x, scale), wanted)
    assert flag_gems.stats()["skip_layer_norm"].triton == 1
