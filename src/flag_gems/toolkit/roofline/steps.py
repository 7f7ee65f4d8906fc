"""One step of Llama-3.2-1B in bf16, as transformers runs it."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

from flag_gems.backends import Target, active_backend
from flag_gems.dispatch.activation import use_gems
from flag_gems.toolkit.roofline.footprint import Footprint

LLAMA_3_2_1B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
BATCH, LENGTH = 4, 4096


@contextlib.contextmanager
def _fake_llama(target: Target | None, layers: int) -> Iterator[tuple[Any, Footprint]]:
    """With no `target`, stock PyTorch."""
    config = LlamaConfig(**copy.deepcopy(LLAMA_3_2_1B) | {"num_hidden_layers": layers})
    footprint = Footprint(target)
    with (
        use_gems(policy="triton") if target else contextlib.nullcontext(),
        # On real tensors transformers sees that the mask is causal and passes none. On fake ones it cannot.
        mock.patch.object(modeling_llama, "create_causal_mask", return_value=None),
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.device(active_backend().device),
        footprint,
    ):
        yield AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), footprint


def training(target: Target | None, layers: int = 16, update: bool = True) -> Footprint:
    """Forward, backward, and AdamW as PyTorch runs it by default on a GPU, with its state already made."""
    with _fake_llama(target, layers) as (model, footprint):
        tokens = torch.zeros(BATCH, LENGTH, dtype=torch.long)
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, foreach=True)
        for parameter in model.parameters():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": torch.tensor(1.0, device="cpu"), **moments}
        footprint.restart()
        output = model(input_ids=tokens, labels=tokens, use_cache=False)
        output.loss.backward()
        if update:
            optimizer.step()
    return footprint


def decoding(target: Target | None, layers: int = 16) -> Footprint:
    """One greedy token for each sequence, after LENGTH others."""
    with _fake_llama(target, layers) as (model, footprint), torch.no_grad():
        tokens = torch.zeros(BATCH, LENGTH, dtype=torch.long)
        prompt = model.eval()(input_ids=tokens, use_cache=True, logits_to_keep=1)
        cache = {name: value for name, value in prompt.items() if name != "logits"}
        footprint.restart()
        model(input_ids=tokens[:, :1], **cache).logits.argmax(-1)
    return footprint


STEPS = {"training": training, "decoding": decoding}
