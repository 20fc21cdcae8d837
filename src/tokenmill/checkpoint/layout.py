"""Which files of a model's folder hold its weights."""

from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from tokenmill.checkpoint.json_files import read_json
from tokenmill.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MODELOPT_STATE = "modelopt_state.pth"  # the quantizers of a model that was saved, not exported
# Reference outputs, LoRA adapters, and Mistral's second copy of the weights under other names.
NOT_WEIGHTS = ["expected.safetensors", "adapter_model.safetensors", "consolidated*.safetensors"]


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files to read. Each exists, and there is at least one."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]  # as in transformers, it wins over an index left behind
    if shards := indexed_shards(folder):
        if missing := [name for name in shards if not (folder / name).is_file()]:
            raise ModelError(
                f"{folder} lacks {len(missing)} of the {len(shards)} files that {INDEX_FILE} "
                f"lists, starting with {missing[0]}"
            )
        return [folder / name for name in shards]
    found = [
        path
        for path in sorted(folder.glob("*.safetensors"))
        if not any(fnmatch(path.name, pattern) for pattern in NOT_WEIGHTS)
    ]
    if found:
        return found
    if any(folder.glob("pytorch_model*.bin*")):
        raise ModelError(
            f"{folder} has only pickled .bin weights, which are not read as they can run code; "
            "convert them to safetensors with transformers' save_pretrained"
        )
    raise ModelError(
        f"{folder} has no weights in safetensors format "
        "(load_format='dummy' runs the model with random ones)"
    )


def indexed_shards(folder: Path) -> list[str]:
    """The file names that the folder's index lists; none if it has no index."""
    path = folder / INDEX_FILE
    if not path.is_file():
        return []
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{path} has no weight_map")
    for shard in weight_map.values():
        if (
            not isinstance(shard, str)
            or shard.startswith("/")
            or ".." in PurePosixPath(shard).parts
        ):
            raise ModelError(f"{path} lists {shard!r}, which is not a file inside the folder")
    return sorted(set(weight_map.values()))
