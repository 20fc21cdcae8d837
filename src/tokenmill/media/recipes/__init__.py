"""The recipe of each family, from its config and its processor's files.

transformers' processors import torch, which the server's process does without, and make float32
copies of every image. These give the same pixels as its Pillow backend, as bytes.
"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.json_files import read_json
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError, RequestError, SettingsError
from tokenmill.media.recipes.base import Recipe
from tokenmill.media.recipes.idefics3 import Idefics3Recipe
from tokenmill.media.recipes.llama4 import Llama4Recipe
from tokenmill.media.recipes.qwen import QwenRecipe

_RECIPES: dict[str, type[QwenRecipe | Idefics3Recipe | Llama4Recipe]] = {
    "idefics3": Idefics3Recipe,
    "llama4": Llama4Recipe,
    "qwen2_5_vl": QwenRecipe,
    "smolvlm": Idefics3Recipe,
}


def load_recipe(folder: Path, config: Any, settings: Settings) -> Recipe | None:
    """None if the model takes only text, or the settings allow nothing else."""
    if config.model_type not in _RECIPES or settings.model_impl == "autodeploy":
        return None
    images = _read_processor(folder, "image_processor", "preprocessor_config.json")
    videos = _read_processor(folder, "video_processor", "video_preprocessor_config.json")
    try:
        recipe = _RECIPES[config.model_type].read(config, images, videos or images)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"the image processor in {folder} is not valid: {error}") from error
    if not any(settings.media_limits[modality] for modality in recipe.placeholders):
        return None
    try:
        return recipe.with_options(settings.mm_processor_kwargs)
    except RequestError as error:
        raise SettingsError(str(error)) from None


def pack_recipe(recipe: Recipe) -> dict[str, Any]:
    family = next(name for name, kind in _RECIPES.items() if isinstance(recipe, kind))
    return {"family": family, "fields": asdict(recipe)}


def unpack_recipe(packed: Mapping[str, Any]) -> Recipe:
    return _RECIPES[packed["family"]](**packed["fields"])


def _read_processor(folder: Path, part: str, own_file: str) -> dict[str, Any]:
    """Newer releases of transformers save all parts in one file, which then comes first."""
    whole = folder / "processor_config.json"
    if whole.is_file() and isinstance(nested := read_json(whole).get(part), dict):
        return nested
    return read_json(folder / own_file) if (folder / own_file).is_file() else {}
