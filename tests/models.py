"""Tiny models of real families, with random weights, and one step of training on them."""

import copy
from unittest import mock

import torch
import transformers
from transformers.loss.loss_utils import LOSS_MAPPING

from tests.harness import DEVICE, MODEL_OPS, running_as

VOCABULARY = 96
FUSED_OPS = (*MODEL_OPS, "gated", "skip_layer_norm", "cross_entropy")

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_OWN = {
    "gemma2": _DECODER | {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16},
    "gemma3_text": _DECODER | {"query_pre_attn_scalar": 16},
    "phi3": _DECODER | {"partial_rotary_factor": 0.5},
    "granite": _DECODER | {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "gpt2": {
        "n_embd": 32,
        "n_head": 2,
        "n_positions": 64,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
    "bert": _ENCODER | _NO_DROPOUT | {"max_position_embeddings": 64},
    "t5": {
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 48,
        "num_heads": 2,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
    "vit": _ENCODER | _NO_DROPOUT | {"image_size": 16, "patch_size": 4, "num_labels": 5},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 5},
}
_HEADS = {
    "bert": "AutoModelForMaskedLM",
    "t5": "AutoModelForSeq2SeqLM",
    "vit": "AutoModelForImageClassification",
    "resnet": "AutoModelForImageClassification",
}


def tiny(family="llama", dtype=torch.float32, layers=2, **settings):
    depth = {"resnet": {}, "t5": {"num_layers": layers}}.get(family, {"num_hidden_layers": layers})
    text = {} if family in ("vit", "resnet") else _TEXT | {"initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **_OWN.get(family, _DECODER) | depth | text | settings)
    torch.manual_seed(0)
    model = getattr(transformers, _HEADS.get(family, "AutoModelForCausalLM")).from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name.lower() or "ln_" in name:  # At their first values, `weight` and `1 + weight` hide.
            parameter.data += torch.randn(parameter.shape) / 4
    return model.to(DEVICE, dtype).train()


def tokens(batch=2, length=12, seed=1):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed)).to(
        DEVICE
    )


def batch_for(model, seed=1):
    if model.main_input_name != "pixel_values":
        return {"input_ids": (ids := tokens(seed=seed)), "labels": ids}
    images = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    return {"pixel_values": images.to(DEVICE, model.dtype), "labels": torch.arange(4).to(DEVICE)}


def step(model, ids, **inputs):
    """The logits, the loss and every gradient."""
    model.zero_grad()
    output = model(ids, labels=ids, **inputs)
    output.loss.backward()
    return [output.logits.clone(), output.loss, *(x.grad for x in model.parameters() if x.requires_grad)]


def errors(model, ids, context=torch.enable_grad, ours=None, **inputs):
    """Our relative error against fp64 in each of `step`'s results, and stock PyTorch's."""
    twin = copy.deepcopy(model).double()
    if hasattr(twin.config, "num_experts") or hasattr(twin.config, "num_local_experts"):
        twin.set_experts_implementation("eager")  # The grouped matmul has no fp64.
    # transformers casts logits to fp32, which would put stock's rounding of the loss into the truth.
    wide_loss = mock.patch.object(torch.Tensor, "float", torch.Tensor.double)(LOSS_MAPPING["ForCausalLM"])
    with mock.patch.dict(LOSS_MAPPING, ForCausalLM=wide_loss):
        truth = step(twin, ids, **inputs)
    assert all(x.dtype == torch.float64 for x in truth)
    with context():
        stock = step(model, ids, **inputs)
        with ours or running_as(ops=FUSED_OPS):
            got = step(model, ids, **inputs)
    assert [x.dtype for x in got] == [x.dtype for x in stock]
    # A key's bias has no gradient but rounding, so the smallest tensors are measured against a typical one.
    floor = torch.stack([x.norm() for x in truth]).median() / 100
    return (
        torch.stack(
            [(x - wanted).norm() / max(wanted.norm(), floor) for x, wanted in zip(side, truth, strict=True)]
        )
        for side in (got, stock)
    )


def assert_as_accurate_as_stock(model, ids, context=torch.enable_grad, dtype=None, ours=None, **inputs):
    got, stock = errors(model, ids, context, ours, **inputs)
    # A scalar's error can vanish by luck, so one rounding is always allowed.
    assert (got <= 3 * stock + torch.finfo(dtype or model.dtype).eps).all(), (got / stock).max()


def train(model, batches, rate=3e-3):
    """The loss at each step of AdamW with clipping, in the forms that are PyTorch's defaults on a GPU."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, foreach=True)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        losses.append(loss.item())
    return losses
