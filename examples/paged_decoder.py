"""Greedy decoding of a Llama on a paged cache: python examples/paged_decoder.py (needs transformers)."""

import torch
import transformers

import flag_gems

BLOCK = 16


@torch.no_grad()
def decode(model: transformers.LlamaForCausalLM, prompts: list[list[int]], steps: int) -> list[list[int]]:
    """Each prompt's next `steps` tokens. The prompts are packed, and then advance together."""
    body, device, dim = model.model, model.device, model.config.head_dim
    width = -(-(max(map(len, prompts)) + steps) // BLOCK)
    table = torch.randperm(len(prompts) * width, device=device).view(-1, width)  # Any blocks will do.
    shape = (len(body.layers), 2, table.numel(), BLOCK, model.config.num_key_value_heads, dim)
    caches = torch.empty(shape, dtype=model.dtype, device=device)
    angles = body.rotary_emb(caches, torch.arange(width * BLOCK, device=device)[None])
    cos, sin = (x[0, :, : dim // 2] for x in angles)

    tokens = torch.tensor([token for prompt in prompts for token in prompt], device=device)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    owners = torch.repeat_interleave(lengths)
    positions = torch.cat([torch.arange(len(prompt), device=device) for prompt in prompts])
    starts, longest, chosen = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), max(map(len, prompts)), []
    for _ in range(steps):
        slots = table[owners, positions // BLOCK] * BLOCK + positions % BLOCK
        x = body.embed_tokens(tokens)
        for layer, (k_cache, v_cache) in zip(body.layers, caches, strict=True):
            attn, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (f(normed).view(len(x), -1, dim) for f in (attn.q_proj, attn.k_proj, attn.v_proj))
            q, k = flag_gems.apply_rotary_pos_emb(q, k, cos, sin, positions)
            flag_gems.reshape_and_cache_flash(k, v, k_cache, v_cache, slots)
            out = flag_gems.flash_attn_varlen_func(
                q, k_cache, v_cache, longest, starts, width * BLOCK,
                seqused_k=lengths, block_table=table, causal=True,
            )  # fmt: skip
            x = x + attn.o_proj(out.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        tokens = model.lm_head(body.norm(x[starts[1:] - 1])).argmax(-1)
        chosen.append(tokens)
        starts, longest = torch.arange(len(prompts) + 1, device=device), 1  # From now on, one token each.
        owners, positions, lengths = starts[:-1], lengths, lengths + 1
    return torch.stack(chosen, 1).tolist()


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    llama = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(flag_gems.device)
    texts = ["The capital of France is", "One, two, three, four, five,"]
    for text, new in zip(texts, decode(llama, tokenizer(texts).input_ids, steps=4), strict=True):
        print(text + tokenizer.decode(new))
