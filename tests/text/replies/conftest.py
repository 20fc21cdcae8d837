import functools

import pytest
import tokenizers

from tests.support.tiny_tokenizers import write_byte_level
from tests.text.replies.samples import FAMILIES, MARKERS
from tokenmill.text.replies import Dialect
from tokenmill.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer_with(tmp_path_factory):
    """Markers are "special" tokens, "added" tokens that are not special, or plain "text"."""

    @functools.cache
    def make(kind):
        folder = write_byte_level(tmp_path_factory.mktemp(kind))
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if kind != "text":
            special = kind == "special"
            backend.add_tokens([tokenizers.AddedToken(each, special=special) for each in MARKERS])
        backend.save(str(folder / "tokenizer.json"))
        return Tokenizer(folder, trust_remote_code=False)

    return make


@pytest.fixture
def dialect_of(tokenizer_with):
    return lambda template, **options: Dialect(
        tokenizer_with("special"), chat_template=template, **options
    )


@pytest.fixture(params=FAMILIES.values(), ids=FAMILIES)
def family(request):
    return request.param
