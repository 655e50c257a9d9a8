"""Tiny seeded models of each family, by the kinds of layer that they have."""

import torch
import transformers

BASE = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # sharp attention, so that a wrong key changes the tokens
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
HEADS = BASE | {"head_dim": 16}


def layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


WINDOWED = {"sliding_window": 8, **layers("sliding_attention", "full_attention")}
EXPERTS = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, **layers("linear_attention", "full_attention")}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
MROPE |= {"mrope_interleaved": True, "partial_rotary_factor": 1.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [2.0**i for i in range(8)]}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
LATENT |= {"v_head_dim": 16, "num_key_value_heads": 4}
ROUTING = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
ROUTING |= {"moe_intermediate_size": 64, "first_k_dense_replace": 0}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 16}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIGLIP |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2}
GEMMA4 = HEADS | WINDOWED | layers(*WINDOWED["layer_types"] * 2)
GEMMA4 |= {"num_kv_shared_layers": 2, "global_head_dim": 32, "enable_moe_block": True}
GEMMA4 |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8}
GEMMA4 |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}

FAMILIES = {
    "llama": HEADS | {"num_hidden_layers": 3},
    "phi3": BASE | {"original_max_position_embeddings": 32, "rope_parameters": LONGROPE},
    "mixtral": HEADS | LOCAL_EXPERTS,
    "qwen3_moe": HEADS | EXPERTS,
    "gpt_oss": HEADS | WINDOWED | LOCAL_EXPERTS | {"max_position_embeddings": 131072},
    "deepseek_v3": BASE | LATENT | ROUTING,
    "deepseek_v2": BASE | LATENT | ROUTING | {"num_hidden_layers": 2, "n_shared_experts": 1},
    "olmoe": BASE | LOCAL_EXPERTS | {"hidden_act": "relu"},  # an activation that MoE lacks
    "lfm2": BASE | layers("conv", "conv", "full_attention", "conv"),
    "lfm2_moe": BASE | EXPERTS | layers("conv", "full_attention") | {"num_dense_layers": 1},
    "qwen3_next": HEADS | DELTA | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5": {
        "text_config": HEADS
        | DELTA
        | layers("linear_attention", "full_attention", "linear_attention", "full_attention")
        | {"rope_parameters": MROPE},
        "vision_config": QWEN_VISION,
    },
    "qwen3_vl": {
        "text_config": HEADS | {"rope_parameters": MROPE, "num_hidden_layers": 2},
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
        "image_token_id": 95,
    },
    "gemma3": {"text_config": HEADS | WINDOWED, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": GEMMA4 | {"use_bidirectional_attention": "vision"},
        "vision_config": None,
        "audio_config": None,
        "image_token_id": 93,
        "video_token_id": 94,
        "audio_token_id": 95,
    },
}


def build(family, settings=None, **changes):
    settings = (settings or FAMILIES.get(family, BASE)) | changes
    multimodal = "text_config" in settings
    auto = getattr(transformers, f"AutoModelFor{'ImageTextToText' if multimodal else 'CausalLM'}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = auto.from_config(config, attn_implementation="eager").requires_grad_(False)
    for weights in model.parameters():
        if weights.std() == 0:  # norms, biases and some routers start as constants
            weights += 0.1 * torch.randn_like(weights)
    return model.eval()
