"""Shrinks a family's default configuration, and keeps all that makes it that family."""

import contextlib

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 96
_MOST_PARAMETERS = 2**24

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: """hidden_size n_embd n_embed d_model dim emb_dim embed_dim word_embed_proj_dim embedding_size
        attention_hidden_size lru_width input_embedding_size output_embedding_size""",
    48: """intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size d_ff dff d_inner n_inner
        decoder_ffn_dim encoder_ffn_dim dense_intermediate_size mlp_hidden_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank
        head_dim d_head attention_head_dim kv_channels swa_head_dim global_head_dim v_head_dim
        swa_v_head_dim qk_head_dim index_head_dim o_lora_rank mamba_d_head mamba_head_dim""",
    16: """qk_nope_head_dim qk_rope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim hidden_size_per_layer_input mamba_d_state ssm_state_size state_size""",
    8: "mamba_chunk_size chunk_size laurel_rank",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads
        n_mamba_heads""",
    2: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        attention_heads num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts
        linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads
        zero_expert_num o_groups num_hidden_layers n_layer n_layers num_layers decoder_layers
        encoder_layers""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_GROUPED = {"num_key_value_heads": 1}
_LATENT = {"head_dim": 16, "qk_head_dim": 32}
_OWN = {
    **dict.fromkeys(
        ["llama", "mistral", "mixtral", "qwen2", "qwen3", "gpt_oss", "gemma2", "gemma4_text"], _GROUPED
    ),
    **dict.fromkeys(["deepseek_v3", "axk1", "youtu", "longcat_flash"], _LATENT),
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "marian": {"decoder_vocab_size": VOCABULARY},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 4},
    "codegen": {"n_head": 4, "rotary_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
}


def _shrunk(settings):
    depth = next((settings[x] for x in ("num_hidden_layers", "num_layers") if settings.get(x)), None)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            value = {"1": _shrunk(next(iter(value.values())))}
        elif isinstance(value, dict) and (name.endswith("_config") or "model_type" in value):
            value = _shrunk(value)
        elif isinstance(value, list) and len(value) == depth:
            # One layer of each of the first two kinds.
            other = next((x for x in value if x != value[0]), value[0])
            value = [_SMALL.get(name, x) for x in (value[0], other)]
        elif name in _SMALL and (type(value) is int or (value is None and name in _OFTEN_UNSET)):
            value = _SMALL[name] if value != 0 else 0
        elif name.endswith("token_id") and value is not None:
            value = VOCABULARY - 1
        small[name] = value
    if isinstance(rope := small.get("rope_parameters"), dict) and "mrope_section" in rope:
        pairs = int(16 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [pairs - 2, 1, 1]
    return small


_OFTEN_UNSET = ("num_experts_per_tok", "n_routed_experts", "head_dim", "num_key_value_heads")


def tiny_model(family, kind=transformers.AutoModelForCausalLM, **changes):
    default = transformers.AutoConfig.for_model(family)
    settings = _shrunk(default.to_dict()) | _OWN.get(family, {}) | changes
    config = type(default).from_dict(settings)
    with contextlib.suppress(AttributeError):
        config.get_text_config().is_decoder = True
    with torch.device("meta"):
        size = sum(x.numel() for x in kind.from_config(config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        # At their first values, `weight` and `1 + weight` hide, and attention is nearly uniform.
        if parameter.is_floating_point():
            parameter.data += torch.randn(parameter.shape) / (4 if parameter.ndim == 1 else 16)
    return model.train()
