import copy
import functools
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

import flag_gems
from flag_gems.integrations import transformers_layers, transformers_patches
from tests.harness import DEVICE, Tensors, assert_accurate, running_as

LAYERS = 2


def tiny(family="llama", dtype=torch.float32):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=96,
        hidden_size=32,
        intermediate_size=48,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
        num_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE, dtype)


def tokens(batch=2, length=12):
    return torch.randint(96, (batch, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)


def step(model, ids, **inputs):
    """The logits, the loss and every gradient."""
    model.zero_grad()
    output = model(ids, labels=ids, **inputs)
    output.loss.backward()
    return [output.logits, output.loss, *(parameter.grad for parameter in model.parameters())]


def errors(model, ids, context=torch.enable_grad, **inputs):
    """Our relative error against fp64 in each of `step`'s results, and stock PyTorch's."""
    truth = step(copy.deepcopy(model).double(), ids, **inputs)
    with context():
        stock = step(model, ids, **inputs)
        with running_as():
            ours = step(model, ids, **inputs)
    assert [x.dtype for x in ours] == [x.dtype for x in stock]
    return (
        torch.stack([(x - wanted).norm() / wanted.norm() for x, wanted in zip(side, truth, strict=True)])
        for side in (ours, stock)
    )


def assert_as_accurate_as_stock(model, ids, context=torch.enable_grad, dtype=None, **inputs):
    ours, stock = errors(model, ids, context, **inputs)
    # A scalar's error can vanish by luck, so one rounding is always allowed.
    assert (ours <= 3 * stock + torch.finfo(dtype or model.dtype).eps).all()


def assert_whole_model_on_triton(layers):
    stats = flag_gems.stats()
    for name, calls in {"attention": layers, "rope": layers, "rms_norm": 2 * layers + 1}.items():
        assert (stats[name].triton, stats[f"{name}_backward"].triton) == (calls, calls)
    assert stats["mm"].triton == 3 * (7 * layers + 1)
    assert not any(record.native for record in stats.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_a_llama_step_matches_pytorch(dtype):
    assert_as_accurate_as_stock(tiny(dtype=dtype), tokens())
    assert_whole_model_on_triton(LAYERS)


def test_a_padded_batch_under_autocast_matches_pytorch():
    padding = torch.ones(2, 12, dtype=torch.long, device=DEVICE)
    padding[0, :5] = 0
    autocast = functools.partial(torch.autocast, DEVICE, torch.bfloat16)
    assert_as_accurate_as_stock(tiny(), tokens(), autocast, torch.bfloat16, attention_mask=padding)
    assert_whole_model_on_triton(LAYERS)


def test_gradient_checkpointing_recomputes_on_triton():
    model = tiny().train()
    model.gradient_checkpointing_enable()
    assert_as_accurate_as_stock(model, tokens())
    assert flag_gems.stats()["attention"].triton == 2 * LAYERS


@pytest.mark.parametrize("family", transformers_patches.FAMILIES[1:])
def test_the_rest_of_the_family_is_swapped_too(family):
    model, ids = tiny(family), tokens(1, 6)
    with torch.no_grad():
        wanted = model(ids).logits
        with running_as():
            got = model(ids).logits
    assert_accurate(got, wanted.cpu().double(), roundings=4)
    norms = sum("Norm" in type(module).__name__ for module in model.modules())
    assert (flag_gems.stats()["rms_norm"].triton, flag_gems.stats()["rope"].triton) == (norms, LAYERS)


def test_generation_picks_the_same_tokens():
    generate = functools.partial(
        tiny().generate, tokens(1, 5), max_new_tokens=4, min_new_tokens=4, do_sample=False
    )
    wanted = generate()
    with running_as():
        assert torch.equal(generate(), wanted)
    assert flag_gems.stats()["attention"].triton == 4 * LAYERS


def test_a_patched_llama_compiles_whole():
    model, ids = tiny(), tokens()
    wanted = step(model, ids, use_cache=False)
    with running_as():
        got = step(torch.compile(model, backend="aot_eager", fullgraph=True), ids, use_cache=False)
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs.cpu().double(), roundings=16)
    assert_whole_model_on_triton(LAYERS)


def patched_attributes():
    return modeling_llama.LlamaRMSNorm.forward, modeling_llama.apply_rotary_pos_emb, list(sys.meta_path)


def test_disable_puts_the_layers_back():
    before = patched_attributes()
    flag_gems.enable()
    assert not any(a == b for a, b in zip(before, patched_attributes(), strict=True))
    kept_by_a_hook = modeling_llama.LlamaRMSNorm(8).to(DEVICE).forward
    flag_gems.disable()
    assert patched_attributes() == before
    kept_by_a_hook(Tensors()(2, 8))
    assert not flag_gems.stats()


def test_models_false_and_selections_leave_layers_alone():
    before = patched_attributes()
    with flag_gems.use_gems(models=False):
        assert patched_attributes() == before
    with flag_gems.use_gems(exclude=["apply_rotary_pos_emb"]):
        assert [a == b for a, b in zip(before, patched_attributes(), strict=True)] == [False, True, False]


def test_transformers_may_be_imported_after_enable():
    script = """
import sys, torch, flag_gems
flag_gems.enable(policy="triton")
assert "transformers" not in sys.modules
from transformers.models.llama.modeling_llama import LlamaRMSNorm
LlamaRMSNorm(8).to(flag_gems.device, torch.bfloat16)(torch.ones(2, 8, device=flag_gems.device).bfloat16())
assert flag_gems.stats()["rms_norm"].triton == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class ClampedNorm(modeling_llama.LlamaRMSNorm):
    """Equal to Llama's, bit for bit, on any input that a test would try."""

    def forward(self, x):
        return super().forward(x).clamp(max=1e9)


@pytest.mark.parametrize("layer", [GemmaRMSNorm, Olmo2RMSNorm, ClampedNorm])
def test_a_norm_that_computes_something_else_is_not_recognised(layer):
    llama = modeling_llama.LlamaRMSNorm
    assert transformers_layers.is_llama_norm(llama, llama.forward)
    assert not transformers_layers.is_llama_norm(layer, layer.forward)


def test_another_librarys_rope_is_left_in_place(monkeypatch):
    original = modeling_llama.apply_rotary_pos_emb
    backwards = lambda q, k, cos, sin: original(q, k, cos, -sin)  # noqa: E731
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", backwards)
    with flag_gems.use_gems():
        assert modeling_llama.apply_rotary_pos_emb is backwards


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_a_real_checkpoint_matches_pytorch(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)
    text = "A kernel that is fast and wrong is worth less than one that is slow and right."
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    ours, stock = errors(model, ids.to(DEVICE))
    # Among 274 tensors, one's error is always small by luck: tensor by tensor, PyTorch's own attention
    # backends differ sixfold. So the logits, the typical tensor and the worst one are compared.
    assert ours[0] <= 1.5 * stock[0]
    assert (ours / stock).median() <= 1.5
    assert ours.max() <= 3 * stock.max()
    assert_whole_model_on_triton(model.config.num_hidden_layers)
