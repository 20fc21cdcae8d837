import pytest

from tests.support.tiny_llm import open_llm, write_tiny_chat_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with open_llm(folder) as llm:
        yield llm
