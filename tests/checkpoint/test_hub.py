import json
import shutil

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects

from tokenmill.checkpoint import hub
from tokenmill.checkpoint.hub import locate
from tokenmill.errors import ModelError

COMMIT = "0" * 40
UNWANTED = ["consolidated.safetensors", "pytorch_model.bin", "original/params.json"]


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_a_folder_is_used_as_it_is(tmp_path):
    assert locate(str(tmp_path), revision="ignored", weights=True) == tmp_path


@pytest.mark.parametrize("name", ["", "./absent", "/absent/model", "a/b/c", "not a name"])
def test_what_is_neither_folder_nor_repository_is_refused(offline_cache, name):
    with pytest.raises(ModelError, match="folder"):
        locate(name, revision=None, weights=True)


def test_a_cached_model_is_found_offline(offline_cache):
    with pytest.raises(ModelError, match=r"'owner/model' .* not in the local cache"):
        locate("owner/model", revision=None, weights=True)

    repository = offline_cache / "models--owner--model"
    snapshot = repository / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").touch()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    assert locate("owner/model", revision=None, weights=True) == snapshot


@pytest.mark.parametrize("shards", [["model.safetensors"], ["a.safetensors", "b.safetensors"]])
def test_only_the_needed_files_are_downloaded(tmp_path, monkeypatch, shards):
    small = {"config.json": "{}", "chat_template.jinja": ""}
    small |= dict.fromkeys(
        ["hf_quant_config.json", "quantize_config.json", "quant_config.json"], ""
    )
    if len(shards) > 1:
        index = {"weight_map": {shard: shard for shard in shards}}
        small["model.safetensors.index.json"] = json.dumps(index)
    remote = small | dict.fromkeys(shards + UNWANTED, "")
    snapshot = tmp_path / COMMIT

    def snapshot_download(model, *, revision, tqdm_class, **patterns):
        for name in filter_repo_objects(remote, **patterns):
            (snapshot / name).parent.mkdir(exist_ok=True)
            (snapshot / name).write_text(remote[name])
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    for weights, expected in [(False, {*small}), (True, {*small, *shards})]:
        folder = locate("owner/model", revision=None, weights=weights)
        assert {path.name for path in folder.iterdir()} == expected
        shutil.rmtree(folder)
