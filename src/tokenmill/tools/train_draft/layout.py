"""A head's files, as SpecForge lays them out."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from tokenmill.models.cost import format_name
from tokenmill.tools.train_draft.head import TrainableHead
from tokenmill.tools.train_draft.shape import HeadShape


def write_head(
    folder: Path, head: TrainableHead, vocabulary: Tensor, dtype: torch.dtype, context: int
) -> None:
    """`vocabulary` has the target's id for each row of `lm_head`."""
    vocabulary = vocabulary.cpu()
    tensors = {name: weight.to("cpu", dtype) for name, weight in head.published().items()}
    tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
    tensors["t2d"] = torch.isin(torch.arange(head.shape.vocab_size), vocabulary)
    (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    config = _config(head.shape, format_name(dtype), context)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _config(shape: HeadShape, dtype: str, context: int) -> dict[str, Any]:
    """In transformers' older spellings, which every reader knows."""
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.inner,
        "hidden_act": "silu",
        "num_attention_heads": shape.heads.query,
        "num_key_value_heads": shape.heads.kv,
        "head_dim": shape.heads.size,
        "attention_bias": False,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "max_position_embeddings": context,
        "vocab_size": shape.vocab_size,
        "draft_vocab_size": shape.draft_vocab_size,
        "tie_word_embeddings": False,
        "torch_dtype": dtype,
        "eagle_config": {
            "use_aux_hidden_state": True,
            "eagle_aux_hidden_state_layer_ids": list(shape.tapped_outputs),
        },
    }
