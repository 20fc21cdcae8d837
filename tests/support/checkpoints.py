"""Running sample checkpoints, and editing copies of them."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import logits_by_position, start_engine
from tests.support.numerics import relative_error
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings
from tokenmill.models.factory import NativeFactory
from tokenmill.quant.readers import embedded_quantization, read_quantization

SAMPLES = Path(__file__).parents[1] / "quant" / "samples"
WEIGHTS_ONLY = {"quantize_activations": False, "kv_cache_dtype": "model"}


def expected_of(folder):
    return {name: each[0] for name, each in load_file(folder / "expected.safetensors").items()}


def logits_of(folder, device="cpu", **settings):
    with start_engine(folder, device, **settings) as engine:
        return logits_by_position(engine, expected_of(folder)["input_ids"].tolist())


def error_of(folder, device="cpu", **settings):
    """Against the producer's logits on its decoded weights."""
    got = logits_of(folder, device, **settings)
    return relative_error(got, expected_of(folder)["logits_weight_only"])


def build_model(folder, **settings):
    config = load_config(folder, overrides=None, trust_remote_code=False)
    factory = NativeFactory(folder, config, Settings(**settings))
    return factory.build(torch.device("cpu"), torch.float32)


def quantization_of(folder):
    config = load_config(folder, overrides=None, trust_remote_code=False)
    return read_quantization(folder, embedded_quantization(config), Settings())


def copy_checkpoint(folder, parent):
    copy = shutil.copytree(folder, parent / folder.name, copy_function=shutil.copyfile)
    copy.chmod(0o700)
    return copy


def tensors_of(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = tensors_of(folder) | changes
    kept = {name: each.contiguous().clone() for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})


def change_config(folder, **changes):
    """None removes a key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))


def change_quantization(folder, **changes):
    """Of config.json, which becomes the only config."""
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    config = json.loads((folder / "config.json").read_text())
    change_config(folder, quantization_config=config["quantization_config"] | changes)
