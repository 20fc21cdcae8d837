import json

import pytest
import torch
from safetensors.torch import save_file

from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.errors import ModelError

TENSORS = {
    "matrix": torch.arange(35, dtype=torch.float32).reshape(5, 7),
    "packed": torch.arange(12.0).reshape(3, 4).to(torch.float8_e4m3fn),
    "scale": torch.tensor(0.25, dtype=torch.bfloat16),
}


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def sharded(tmp_path):
    for name, tensor in TENSORS.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    write_index(tmp_path, {name: f"{name}.safetensors" for name in TENSORS})
    return tmp_path


def test_shards_read_back_whole_and_in_slices(sharded):
    save_file({"stale": torch.ones(1)}, sharded / "not-in-the-index.safetensors")
    with TensorFiles(sharded) as files:
        assert files.names == set(TENSORS)
        assert "scale" in files and "stale" not in files
        assert files.total_bytes == 35 * 4 + 12 + 2
        for name, tensor in TENSORS.items():
            assert (files.dtype(name), files.shape(name)) == (tensor.dtype, tuple(tensor.shape))
            assert torch.equal(files.read(name).float(), tensor.float())
        index = (slice(1, 3), slice(2, 4))
        for name in ("matrix", "packed"):
            assert torch.equal(files.read(name, index).float(), TENSORS[name].float()[index])


@pytest.mark.parametrize("name", ["model.safetensors", "weights.safetensors"])
def test_files_that_are_not_the_weights_are_left_out(tmp_path, name):
    save_file(TENSORS, tmp_path / name)
    save_file({"logits": torch.ones(1)}, tmp_path / "expected.safetensors")
    save_file({"layers.0.wq": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    with TensorFiles(tmp_path) as files:
        assert files.names == set(TENSORS)


def test_a_missing_tensor_is_named(sharded):
    """S9"""
    with TensorFiles(sharded) as files, pytest.raises(ModelError, match="no tensor lm_head"):
        files.read("lm_head.weight")


@pytest.mark.parametrize("kept_bytes", [0, 5, 20, -1])
def test_a_truncated_shard_fails_at_open(sharded, kept_bytes):
    shard = sharded / "matrix.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept_bytes])
    with pytest.raises(ModelError, match=r"matrix\.safetensors is truncated"):
        TensorFiles(sharded)


def test_a_missing_shard_is_named(sharded):
    (sharded / "packed.safetensors").unlink()
    with pytest.raises(ModelError, match=r"lacks 1 of the 3 .* packed\.safetensors"):
        TensorFiles(sharded)


def test_a_tensor_in_two_shards_is_refused(sharded):
    save_file({"scale": torch.ones(()), "matrix": torch.ones(1)}, sharded / "scale.safetensors")
    with pytest.raises(ModelError, match="tensor matrix is in"):
        TensorFiles(sharded)


def test_an_index_cannot_point_outside_its_folder(sharded):
    inner = sharded / "inner"
    inner.mkdir()
    write_index(inner, {"matrix": "../matrix.safetensors"})
    with pytest.raises(ModelError, match="not a file inside the folder"):
        TensorFiles(inner)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("pytorch_model.bin", "", r"\.bin weights"),
        ("model.safetensors.index.json", "{}", "no weight_map"),
        ("config.json", "{}", "no weights"),
    ],
)
def test_a_folder_without_real_weights_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=message):
        TensorFiles(tmp_path)
