"""The jobs whose steps are timed and counted. Their weights are random."""

import copy
import itertools
from collections.abc import Iterator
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
_QWEN3_0_6B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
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

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Job:
    title: str
    family: str
    sizes: dict[str, Any]
    length: int = 2048
    batch: int = 4
    lora: bool = False
    """PEFT's, of rank 16 on every linear layer, with fp32 adapters under autocast."""
    fp32_weights: bool = False
    """Under autocast."""
    embedding_scale: float = 1
    """Random layers amplify rounding, unless the embedding outweighs them. Unscaled, a model with
    Llama-3-8B's depth and gains has bf16 gradients a quarter off fp32's, which would hide a fault.
    """
    checkpointed: bool = False
    documents: int = 1
    """In each row, of random lengths."""
    padded: bool = False
    """Examples of up to `length` tokens with an unlabelled prompt, so each batch has a width of its own."""
    new_tokens: int = 0
    """With any, a step is one call of `generate` on a prompt of `length` tokens, and nothing is trained."""
    precision: str | None = None
    """What our sides ask for. Stock and `compiled` stay in 16 bits."""

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.sizes

    @property
    def shape(self) -> str:
        if self.new_tokens:
            return f"{self.batch} x {self.new_tokens} new tokens"
        return f"{self.batch} x {'up to ' * self.padded}{self.length} tokens"

    def shares_model_with(self, other: "Job") -> bool:
        fields = ("family", "sizes", "lora", "fp32_weights", "embedding_scale")
        return all(getattr(self, name) == getattr(other, name) for name in fields)

    def tiny(self) -> "Job":
        sizes = self.sizes | _TINY | (_TINY_EXPERTS if self.has_experts else {})
        shape = {"batch": 1 + self.padded, "length": 32, "new_tokens": min(self.new_tokens, 2)}
        return replace(self, title=f"tiny {self.title}", sizes=sizes, **shape)

    def with_layers(self, count: int) -> "Job":
        return replace(self, sizes=self.sizes | {"num_hidden_layers": count})

    def model(self, device: torch.device, dtype: torch.dtype) -> Any:
        torch.manual_seed(0)
        with device:
            config = transformers.AutoConfig.for_model(
                self.family, **copy.deepcopy(self.sizes), use_cache=False
            )
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32 if self.fp32_weights else dtype, attn_implementation="sdpa"
            )
            model.get_input_embeddings().weight.detach().mul_(self.embedding_scale)
            if self.lora:
                import peft

                # With the usual zeros in B, A would get no gradient to check.
                options = peft.LoraConfig(
                    r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False
                )
                model = peft.get_peft_model(model, options)
        self.set_mode(model)
        return model

    def set_mode(self, model: Any) -> None:
        """Readies a model that another job may have used."""
        model.train(not self.new_tokens)
        if self.checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        elif model.is_gradient_checkpointing:
            model.gradient_checkpointing_disable()
            model.disable_input_require_grads()

    def batches(self, device: torch.device) -> Iterator[Inputs]:
        """The same endless series in every process."""
        generator = torch.Generator().manual_seed(1)
        while True:
            tokens = torch.randint(
                1, self.sizes["vocab_size"], (self.batch, self.length), generator=generator
            )
            inputs = _padded(tokens, generator) if self.padded else {"input_ids": tokens, "labels": tokens}
            if self.documents > 1:
                inputs["position_ids"] = _packed_positions(tokens, self.documents, generator)
            yield {name: x.to(device) for name, x in inputs.items()}

    def inputs(self, device: torch.device) -> Inputs:
        return next(self.batches(device))

    def tokens_in(self, inputs: Inputs) -> int:
        """Those that are trained on or generated. Padding does not count."""
        if self.padded:
            return int(inputs["attention_mask"].sum())
        return self.batch * (self.new_tokens or self.length)

    def loss(self, model: Any, inputs: Inputs, dtype: torch.dtype) -> Tensor:
        is_mixed = (self.lora or self.fp32_weights) and dtype != torch.float32
        with torch.autocast(inputs["input_ids"].device.type, dtype, enabled=is_mixed):
            return model(**inputs).loss


def _packed_positions(tokens: Tensor, documents: int, generator: torch.Generator) -> Tensor:
    length = tokens.shape[1]
    cuts = sorted(torch.randint(1, length, (documents - 1,), generator=generator).tolist())
    positions = torch.cat(
        [torch.arange(end - start) for start, end in itertools.pairwise([0, *cuts, length])]
    )
    return positions.expand_as(tokens)


def _padded(tokens: Tensor, generator: torch.Generator) -> Inputs:
    """Lengths are log-normal, with a median of 446 at a limit of 1,280. Two fifths of each are prompt."""
    batch, limit = tokens.shape
    lengths = (torch.randn(batch, 1, generator=generator) * 0.7 + 6.1).exp() * (limit / 1280)
    lengths = lengths.long().clamp(max(limit // 40, 4), limit - 1)
    places = torch.arange(int(lengths.max()))
    mask, tokens = places < lengths, tokens[:, : len(places)]
    labels = tokens.masked_fill(~mask | (places < 0.4 * lengths), -100)
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}


def optimizer_of(model: Any, lr: float = 1e-5, fused: bool | None = None) -> torch.optim.Optimizer:
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=lr, fused=fused)


_FULL = Job("Llama-3.2-1B", "llama", LLAMA_3_2_1B)
_LORA = Job("Llama-3-8B, LoRA", "llama", _LLAMA_3_8B, batch=2, lora=True, embedding_scale=800)
JOBS = {
    "full": _FULL,
    "mixed": replace(_FULL, title="Llama-3.2-1B, fp32 weights under autocast", fp32_weights=True),
    "long": replace(_FULL, title="Llama-3.2-1B, one long sequence", batch=1, length=16384),
    "lora": _LORA,
    "checkpointed": replace(_LORA, title="Llama-3-8B, LoRA, checkpointed", batch=4, checkpointed=True),
    "packed": replace(_LORA, title="Llama-3-8B, LoRA, 8 packed documents", batch=1, length=4096, documents=8),
    "chat": replace(_LORA, title="Llama-3-8B, LoRA, padded examples", batch=4, length=1280, padded=True),
    "full_fp8": replace(_FULL, title="Llama-3.2-1B, FP8", precision="fp8"),
    "lora_fp8": replace(_LORA, title="Llama-3-8B, LoRA, FP8", precision="fp8"),
    "experts": Job("Qwen3-30B-A3B, 4 layers", "qwen3_moe", _QWEN3_30B_A3B),
    "small": Job("Qwen3-0.6B, LoRA", "qwen3", _QWEN3_0_6B, batch=2, length=512, lora=True),
    "decode": replace(_FULL, title="Llama-3.2-1B, decoding", batch=8, length=128, new_tokens=48),
}
