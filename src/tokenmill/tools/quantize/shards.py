"""Writing tensors to safetensors files, holding one file's worth at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tokenmill.checkpoint.layout import INDEX_FILE, SINGLE_FILE

SHARD_BYTES = 2 * 10**9

Tensors = dict[str, Tensor]


def write_shards(folder: Path, groups: Iterable[Tensors]) -> None:
    """Each group stays in one file, as some loaders want a weight beside its scales."""
    names: list[list[str]] = []
    total_size = 0
    for shard in _gather(groups):
        _save(shard, folder / str(len(names)))
        names.append(list(shard))
        total_size += sum(tensor.nbytes for tensor in shard.values())
    if len(names) == 1:
        (folder / "0").rename(folder / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for index, held in enumerate(names):
        file = f"model-{index + 1:05}-of-{len(names):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        weight_map |= dict.fromkeys(held, file)
    content = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / INDEX_FILE).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _gather(groups: Iterable[Tensors]) -> Iterator[Tensors]:
    """Each shard lies in the same buffer, and so lasts until the next is asked for.

    Left among the temporaries of quantizing, its tensors would pin several times their size.
    """
    buffer = torch.empty(SHARD_BYTES, dtype=torch.uint8)
    shard: Tensors = {}
    used = 0
    for group in groups:
        size = sum(map(_room_for, group.values()))
        if size > SHARD_BYTES:
            yield group
            continue
        if used + size > SHARD_BYTES:
            yield shard
            shard, used = {}, 0
        for name, tensor in group.items():
            place = buffer[used : used + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            shard[name] = place.copy_(tensor)
            used += _room_for(tensor)
    if shard:
        yield shard


def _room_for(tensor: Tensor) -> int:
    """Whole words, so that a tensor of any type can follow."""
    return tensor.nbytes + -tensor.nbytes % 8


def _save(tensors: Tensors, path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file to its owner alone
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error).rpartition("I/O error: ")[2]) from error
    path.chmod(mode)
