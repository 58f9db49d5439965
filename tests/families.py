"""A tiny random model of any causal family in transformers, made by shrinking the family's default config.

Windows, chunks and other lengths at which a model changes its behaviour are set to about 20 tokens. That is longer
than the self-check's probe, and shorter than the sequences of `uneven_examples`, so a fault there cannot hide.
"""

import dataclasses
from itertools import cycle, islice

import torch
from toys import BOS, END, EOS, VOCABULARY
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

LAYERS = 4
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    64: "d_inner mamba_d_ssm",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff dim_ff intermediate_size_mlp
        dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size feed_forward_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        input_embedding_size output_embedding_size attention_hidden_size ple_embed_dim index_n_heads indexer_n_heads""",
    20: """sliding_window sliding_window_size attention_chunk_size attention_window_size window_size keep_window_size
        floor_scale log_scaling_n_floor index_topk indexer_budget rel_extent""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank q_lora_rank o_lora_rank
        mamba_d_head mamba_head_dim index_head_dim indexer_head_dim global_head_dim mamba_chunk_size chunk_size
        router_hidden_size qk_head_dim""",
    8: """head_dim d_head dim_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim swa_head_dim
        linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size state_size
        hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank query_pre_attn_scalar loop_gate_rank""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads mamba_n_heads
        mamba_num_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim time_step_rank
        mamba_dt_rank""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k
        moe_topk num_experts_per_token o_groups zero_expert_num""",
    1: "n_group n_groups topk_group num_expert_group first_k_dense_replace num_dense_layers",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
_SETTINGS |= dict.fromkeys(
    ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers", "num_blocks"],
    LAYERS,
)
_SETTINGS |= {"initializer_range": 0.1, "init_std": 0.1, "is_decoder": True, "is_encoder_decoder": False}
_SETTINGS |= {"bos_token_id": BOS, "eos_token_id": END, "pad_token_id": EOS, "decoder_start_token_id": BOS}
_LATENT = {"num_key_value_heads": 4}  # latent attention has a key head for each query head
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_INDEXER = {
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 20,
    "indexer_compress_ratio": 4,
}
# What the shrinking cannot work out, and layers that the default config lacks but published models have.
_GEMMA_4 = {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 16}
_OWN = {
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"layer_types": ["conv", "full_attention"] * 2} for name in ("lfm2", "lfm2_moe")},
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"], _QWEN_INDEXER),
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "doge": {"keep_window_size": 512},  # beyond it, repeated tokens tie, and the stock model's own choice is arbitrary
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "eos_token_id": END},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"layer_types": _GEMMA_4["layer_types"], "num_kv_shared_layers": 2},
    "gemma4_text": _GEMMA_4
    | {
        "num_kv_shared_layers": 2,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "gemma4_unified_text": _GEMMA_4,
    "git": {"vision_config": _TOWER | {"image_size": 16}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "mamba2": {"head_dim": 16},
    "minicpm3": {"scale_emb": 1, "dim_model_base": 16},
    "nemotron": {"num_key_value_heads": 2},
    "phi4_multimodal": {
        "vision_config": _TOWER,
        "audio_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_blocks": 1,
            "num_attention_heads": 2,
            "ext_pw_out_channel": 16,
            "depthwise_separable_out_channel": 16,
            "nemo_conv_channels": 16,
        },
    },
    "roc_bert": {"pronunciation_embed_dim": 8, "shape_embed_dim": 8},
    "rwkv": {"rescale_every": 2},
    "xlm": {"causal": True, "pad_token_id": BOS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
# Multimodal families that are published in no other form.
TOWERS = {
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
    "gemma3": _TOWER | {"image_size": 64, "patch_size": 4},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "llama4": _TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
}


def auto_class(family):
    return AutoModelForImageTextToText if family in TOWERS else AutoModelForCausalLM


def causal_families():
    """A multimodal one is known by its text model, unless it is in TOWERS."""
    return [
        name
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if name in TOWERS or "text_config" not in CONFIG_MAPPING[name].sub_configs
    ]


def shrunk_config(family, **changes):
    kind = CONFIG_MAPPING[family]
    if family in TOWERS:
        return kind(text_config=shrunk_config(f"{family}_text", **changes), vision_config=TOWERS[family])
    default = kind()
    fields = {field.name for field in dataclasses.fields(kind)}
    had = vars(default)
    settings = {name: value for name, value in _SETTINGS.items() if name in fields and had.get(name, 1) is not None}
    settings |= {name: _SETTINGS[name] for name in fields & {"head_dim", "sliding_window"} if had.get(name)}
    settings |= {"is_encoder_decoder": False} if "is_encoder_decoder" in fields else {}
    for name in fields & {"layer_types", "mlp_layer_types", "layers_block_type"}:
        if kinds := list(dict.fromkeys(had.get(name) or ())):
            settings[name] = list(islice(cycle(kinds), LAYERS))
    if "kv_lora_rank" in settings:
        settings |= _LATENT
    return kind(**settings | _OWN.get(family, {}) | changes)


def shrunk_model(family, **changes):
    """Weights that start as constants, such as sinks and gates, are moved so that they count."""
    torch.manual_seed(0)
    config = shrunk_config(family, **changes)
    with torch.device("meta"):
        size = auto_class(family).from_config(config).num_parameters()
    if size > 5e6:
        raise ValueError(f"it still has {size:,} parameters")
    model = auto_class(family).from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.min() == parameter.max():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model
