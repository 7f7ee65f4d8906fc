"""The training jobs whose steps are timed and counted. Their weights are random."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from flag_gems.toolkit.roofline.steps import LLAMA_3_2_1B

_LLAMA_3_8B = LLAMA_3_2_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
_QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
_TINY = {
    "vocab_size": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_TINY_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}


@dataclass(frozen=True)
class Job:
    title: str
    family: str
    sizes: dict[str, Any]
    length: int = 2048
    batch: int = 4
    lora: bool = False
    """PEFT's, of rank 16 on every linear layer, with fp32 adapters under autocast."""
    checkpointed: bool = False
    documents: int = 1
    """In each row."""

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.sizes

    def tiny(self) -> "Job":
        sizes = self.sizes | _TINY | (_TINY_EXPERTS if self.has_experts else {})
        return replace(self, title=f"tiny {self.title}", sizes=sizes, batch=1, length=32)

    def with_layers(self, count: int) -> "Job":
        return replace(self, sizes=self.sizes | {"num_hidden_layers": count})

    def model(self, device: torch.device, dtype: torch.dtype) -> Any:
        torch.manual_seed(0)
        with device:
            config = transformers.AutoConfig.for_model(
                self.family, **copy.deepcopy(self.sizes), use_cache=False
            )
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype, attn_implementation="sdpa"
            )
            if self.checkpointed:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            if self.lora:
                import peft

                # With the usual zeros in B, A would get no gradient to check.
                options = peft.LoraConfig(
                    r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False
                )
                model = peft.get_peft_model(model, options)
        return model.train()

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        tokens = torch.randint(self.sizes["vocab_size"], (self.batch, self.length), device=device)
        inputs = {"input_ids": tokens, "labels": tokens}
        if self.documents > 1:
            positions = torch.arange(self.length, device=device) % (self.length // self.documents)
            inputs["position_ids"] = positions.expand(self.batch, -1)
        return inputs

    def loss(self, model: Any, inputs: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
        device = inputs["input_ids"].device.type
        with torch.autocast(device, dtype, enabled=self.lora and dtype != torch.float32):
            return model(**inputs).loss


def optimizer_of(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-5)


_LORA = Job("Llama-3-8B, LoRA", "llama", _LLAMA_3_8B, lora=True)
JOBS = {
    "full": Job("Llama-3.2-1B", "llama", LLAMA_3_2_1B),
    "lora": _LORA,
    "checkpointed": replace(_LORA, title="Llama-3-8B, LoRA, checkpointed", checkpointed=True),
    "packed": replace(_LORA, title="Llama-3-8B, LoRA, 8 documents a row", documents=8),
    "experts": Job("Qwen3-30B-A3B, 4 layers", "qwen3_moe", _QWEN3_30B_A3B),
}
