import logging

import pytest
from tokenizers import Tokenizer

from tests.cli.conftest import tokenmill  # noqa: F401
from tests.evals.copies import write_copies
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_tokenizers import write_sentencepiece


@pytest.fixture
def copies(tmp_path):
    return write_copies(tmp_path / "copies")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = write_sentencepiece(tmp_path_factory.mktemp("eval-model"))
    size = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    return write_tiny_model(folder, vocab_size=size, max_position_embeddings=512)


@pytest.fixture(autouse=True)
def restored_log(monkeypatch):
    monkeypatch.setattr(logging.getLogger("lm_eval"), "handlers", [])


@pytest.fixture
def offline(monkeypatch):
    """datasets would report each load to its makers."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
