import json
import logging

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from tests.cli.conftest import tokenmill  # noqa: F401
from tests.evals.copies import write_copies
from tests.support.tiny_models import TINY
from tests.support.tiny_tokenizers import write_sentencepiece


@pytest.fixture
def copies(tmp_path):
    return write_copies(tmp_path / "copies")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A random Llama, written without transformers' model classes, which take seconds to import."""
    folder = write_sentencepiece(tmp_path_factory.mktemp("eval-model"))
    size = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    config = TINY | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    config |= {"vocab_size": size, "num_hidden_layers": 1, "max_position_embeddings": 512}
    (folder / "config.json").write_text(json.dumps(config))
    block = {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    block |= {f"self_attn.{name}_proj": (64 if name in "qo" else 32, 64) for name in "qkvo"}
    block |= {"mlp.gate_proj": (112, 64), "mlp.up_proj": (112, 64), "mlp.down_proj": (64, 112)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (size, 64), "model.norm": (64,), "lm_head": (size, 64)}
    draws = torch.Generator().manual_seed(0)
    weights = {
        f"{name}.weight": torch.randn(shape, generator=draws) * (0.2 if shape[1:] else 1)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(autouse=True)
def restored_log(monkeypatch):
    monkeypatch.setattr(logging.getLogger("lm_eval"), "handlers", [])


@pytest.fixture
def offline(monkeypatch):
    """datasets would report each load to its makers."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
