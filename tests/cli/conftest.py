import io
import json
import logging
import sys
from typing import NamedTuple

import pytest
import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.tiny_models import write_tiny_model
from tokenmill.cli.main import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def records(self):
        return sorted(map(json.loads, self.out.splitlines()), key=lambda record: record["index"])

    @property
    def errors(self):
        return [line for line in self.err.splitlines() if line.startswith("error: ")]


@pytest.fixture
def tokenmill(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder. `typed` makes stdin a terminal."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("tokenmill")
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level

    def run(*arguments, stdin=b"", typed=False):
        stream = io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8")
        stream.isatty = lambda: typed
        monkeypatch.setattr(sys, "stdin", stream)
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        return Outcome(caught.value.code, *capsys.readouterr())

    yield run
    logger.setLevel(level)


CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}<a>"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model with a token for each of 256 characters, and no end-of-sequence token."""
    folder = write_tiny_model(tmp_path_factory.mktemp("tiny"))
    characters = [chr(code) for code in (*range(0x20, 0x7F), *range(0x4E00, 0x4EA1))]
    backend = Tokenizer(BPE({character: id for id, character in enumerate(characters)}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def greedy(tiny):
    """transformers' continuation of a text."""
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny)

    def continue_text(text, count):
        ids = tokenizer.encode(text)
        for _ in range(count):
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        return "".join(tokenizer.convert_ids_to_tokens(ids[-count:]))

    return continue_text
