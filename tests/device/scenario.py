"""Models and batches large enough for the default policy to fuse, and the checks of their steps.

With `TINY_SCENARIOS=1` they are small enough for the interpreter, which tries the tests' own code.
"""

import copy
import os

import pytest
import torch
import transformers
from torch import nn

import flag_gems
from tests.harness import DEVICE

HAS_DEVICE = DEVICE == "cuda"
TINY = os.environ.get("TINY_SCENARIOS") == "1"
never_tiny = pytest.mark.skipif(not HAS_DEVICE, reason="needs a CUDA device")


def size(real, tiny):
    return tiny if TINY else real


HIDDEN, INNER, HEADS, GROUPS = size((2048, 4096, 16, 8), (64, 128, 2, 1))
VOCABULARY, BATCH, LENGTH = size((16000, 4, 1100), (96, 2, 40))
FUSED = ("rms_norm", "rope", "gated", "cross_entropy")


def decoder(family="llama", dtype=torch.bfloat16, layers=2, attention="sdpa", **settings):
    sizes = {
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_key_value_heads": GROUPS,
        "head_dim": HIDDEN // HEADS,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": layers,
        "max_position_embeddings": 4096,
    }
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    config = transformers.AutoConfig.for_model(family, **sizes | special | settings)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention
        )
    for name, parameter in model.named_parameters():
        if "norm" in name:  # At their first values, `weight` and `1 + weight` hide.
            parameter.data += torch.randn_like(parameter) / 10
    return model.train()


def with_lora(model, dropout=0.0):
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=dropout, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # With B at zero, A's gradient would check nothing.
            nn.init.normal_(parameter, std=0.02)
    return model.train()


def batch(seed=0, rows=BATCH, length=LENGTH, layout="right", ignored=0.3):
    """`layout` is the side of the padding, "packed" or "dense". The first row is always full."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(16, VOCABULARY, (rows, length), generator=generator)
    labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < ignored, -100)
    inputs, places = {"input_ids": ids, "labels": labels}, torch.arange(length)
    if layout in ("left", "right"):
        lengths = torch.randint(max(length // 4, 1), length, (rows, 1), generator=generator)
        lengths[0] = length
        mask = (places if layout == "right" else places.flip(0)) < lengths
        labels.masked_fill_(~(mask & mask.roll(1, 1)), -100)
        inputs["attention_mask"] = mask.long()
    if layout == "packed":
        starts = torch.rand(ids.shape, generator=generator) < 6 / length
        inputs["position_ids"] = places - (places * starts).cummax(1).values
    return {name: x.to(DEVICE) for name, x in inputs.items()}


def normal(*shape, dtype=torch.bfloat16, std=1.0):
    return torch.empty(shape, device=DEVICE, dtype=dtype).normal_(std=std)


def autocast(dtype, **options):
    return torch.autocast(DEVICE, dtype, enabled=dtype is not None, **options)


def step(model, inputs, cast=None):
    """The loss and every gradient, by name."""
    model.zero_grad()
    with autocast(cast):
        loss = model(**inputs).loss
    loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return {"loss": loss.detach()} | gradients


def train(model, optimizer, batches, cast=None):
    losses = []
    for inputs in batches:
        with autocast(cast):
            loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def result_and_gradients(function, inputs, upstream=None, dtype=None):
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    result = function(*leaves)
    gradients = torch.autograd.grad(result, leaves, None if upstream is None else upstream.to(result.dtype))
    return {"result": result.detach()} | dict(enumerate(gradients))


def in_fp32(model):
    return copy.deepcopy(model).float()


def written_out_attention(q, k, v, is_causal=False):
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if is_causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return scores.softmax(-1) @ v


def poison_free_memory():
    """The allocator's next blocks then hold NaN in every float, and -1 in every integer."""
    if HAS_DEVICE:
        torch.cuda.empty_cache()
        sizes = [2**30, *[2**19] * 64, *[2**12] * 256]
        blocks = [torch.full((count,), 255, dtype=torch.uint8, device=DEVICE) for count in sizes]
        blocks.clear()


def _by_name(results):
    return results if isinstance(results, dict) else {"result": results}


def _errors(results, wanted):
    """Relative, in the L2 norm."""
    results, wanted = _by_name(results), _by_name(wanted)
    assert results.keys() == wanted.keys()
    pairs = ((name, x.detach().double(), wanted[name].detach().double()) for name, x in results.items())
    return {name: float((x - y).norm() / y.norm().clamp(min=1e-30)) for name, x, y in pairs}


def assert_within(limit, results, wanted):
    over = {name: error for name, error in _errors(results, wanted).items() if not error <= limit}
    assert not over, over


def assert_as_accurate(ours, stock, exact, floor=1e-3):
    """Our error is at most twice stock's, plus the floor."""
    layouts = [{name: (x.dtype, x.shape) for name, x in _by_name(side).items()} for side in (ours, stock)]
    assert layouts[0] == layouts[1]
    theirs = _errors(stock, exact)
    over = {
        name: (x, theirs[name])
        for name, x in _errors(ours, exact).items()
        if not x <= 2 * theirs[name] + floor
    }
    assert not over, over


def assert_step_as_accurate(model, inputs, cast=None, floor=1e-3, **options):
    exact, stock = step(in_fp32(model), inputs), step(model, inputs, cast)
    with flag_gems.use_gems(**options):
        poison_free_memory()
        ours = step(model, inputs, cast)
    assert_as_accurate(ours, stock, exact, floor)


def assert_ran(*ops):
    """Each is part of the name of an op that ran on Triton."""
    ran = [name for name, count in flag_gems.stats().items() if count.triton]
    missing = [op for op in ops if not any(op in name for name in ran)]
    assert not missing, (missing, ran)
