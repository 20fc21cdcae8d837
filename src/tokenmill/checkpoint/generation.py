"""What a checkpoint says about generating: when to stop, and how to sample."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tokenmill.checkpoint.json_files import read_json
from tokenmill.errors import ModelError

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationConfig:
    eos_ids: frozenset[int]
    sampling: dict[str, Any]


def load_generation_config(folder: Path, config: PreTrainedConfig) -> GenerationConfig:
    path = folder / "generation_config.json"
    stored = read_json(path) if path.is_file() else {}
    # Chat models often name their end-of-turn token in only one of these.
    eos_ids = _token_ids(stored.get("eos_token_id"), path)
    for part in (config, config.get_text_config()):
        eos_ids |= _token_ids(getattr(part, "eos_token_id", None), folder / "config.json")
    sampling = {key: stored[key] for key in _SAMPLING_KEYS if stored.get(key) is not None}
    return GenerationConfig(eos_ids, sampling)


def _token_ids(value: Any, path: Path) -> frozenset[int]:
    if value is None:
        return frozenset()
    ids = value if isinstance(value, list | tuple) else [value]
    if not all(type(token) is int for token in ids):
        raise ModelError(f"eos_token_id in {path} must be an id or a list of ids, not {value!r}")
    return frozenset(ids)
