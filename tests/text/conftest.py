import pytest

from tests.support.tiny_tokenizers import write_byte_level, write_sentencepiece
from tokenmill.text.tokenizer import Tokenizer


@pytest.fixture(scope="session", params=[write_sentencepiece, write_byte_level])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(request.param(tmp_path_factory.mktemp("tokenizer")), trust_remote_code=False)
