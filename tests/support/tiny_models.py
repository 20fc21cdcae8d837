"""Small random models, saved by transformers."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_MIXTRAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 48}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
    "rms_norm_eps": 0.05,  # large enough to matter
}
OF_FAMILY = {
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _MIXTRAL_EXPERTS,
    "llama4_text": {
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
        "moe_layers": [0, 1],
        "num_local_experts": 6,
        "intermediate_size": 48,
        "intermediate_size_mlp": 80,
        "attention_chunk_size": 8,
        "floor_scale": 5,
        "attn_scale": 0.4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    },
    "mixtral": _MIXTRAL_EXPERTS,
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 80},
    "qwen3_moe": _QWEN_EXPERTS,
}


def write_tiny_model(folder, family="llama", **config_overrides):
    config = AutoConfig.for_model(family, **TINY | OF_FAMILY.get(family, {}) | config_overrides)
    return write_random_weights(folder, config, AutoModelForCausalLM)


def write_random_weights(folder, config, auto_class):
    """Large enough that a wrong RoPE base, bias or norm changes the logits."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto_class.from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if parameter.dim() >= 4:  # a convolution
                parameter.data.normal_(0, parameter[0].numel() ** -0.5)
            elif parameter.dim() >= 2:  # stacked experts are [experts, outputs, inputs]
                parameter.data.normal_(0, 1.2 * parameter.shape[-1] ** -0.5)
            else:
                parameter.data.normal_(0 if name.endswith("bias") else 1, 0.3)
    model.save_pretrained(folder)
    return Path(folder)
