"""Text to run a model on: a user's file or Python's documentation, cut into sequences of ids."""

import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenmill.config import files
from tokenmill.config.declare import brief
from tokenmill.errors import FileError, ModelError, RequestError
from tokenmill.text.tokenizer import Tokenizer, has_tokenizer

MOST_BYTES = 4 << 20  # read from the start of a file
_MOST_CHARACTERS = 1 << 19  # of one document; tokenizing takes 100 bytes for each
_FIELDS = {"messages": list, "text": str, "prompt": str}  # the first that a record has is used


@dataclass(frozen=True)
class Document:
    where: str  # for messages: "train.jsonl, line 40"
    content: str | list[Any]  # a text, or a conversation


@dataclass(frozen=True)
class Sample:
    """The part of a corpus that is run. Each sequence starts with an empty context."""

    source: str
    sequences: Sequence[tuple[int, ...]]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: Sequence[Document]
    path: Path | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Plain text is one document, and JSONL has one a line."""
        text, is_whole = files.read_start(path, MOST_BYTES)
        if files.looks_like_json(path, text):
            if not is_whole and not (text := text.rpartition("\n")[0]):
                raise FileError(
                    f"{path}, line 1: longer than {MOST_BYTES >> 20} MiB; "
                    "each line must hold one record"
                )
            documents = [_read_record(*each) for each in files.parse_jsonl(text, path)]
        else:
            documents = [Document(str(path), text.strip())]
        if not (documents := [each for each in documents if each.content]):
            raise FileError(f"{path} holds no text")
        return cls(str(path), documents, path)

    @classmethod
    def python_reference(cls, half: int) -> Self:
        """Half 0 or 1 of the pages behind Python's `help`. The two share no paragraph."""
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise FileError(
                "this Python lacks pydoc_data, the default text: name a file of text instead"
            ) from None
        # Topics quote one another at length.
        pages = "\n\n".join(topics[name] for name in sorted(topics))
        paragraphs = list(dict.fromkeys(re.split(r"\n\n+", pages)))
        middle = len(paragraphs) // 2
        text = "\n\n".join(paragraphs[middle:] if half else paragraphs[:middle])
        name = f"Python {platform.python_version()}'s language reference, part {half + 1} of 2"
        return cls(name, [Document(name, text)])

    def sample(
        self,
        tokenizer: Tokenizer,
        *,
        vocab_size: int,
        length: int,
        most_tokens: int,
        without: Iterable[tuple[int, ...]] = (),
    ) -> Sample:
        """The first sequences of up to `length` tokens, less repeats and those of `without`."""
        seen, sequences = set(without), []
        is_restricted = bool(seen)
        for sequence in self._sequences(tokenizer, length):
            if len(sequence) < 2 or sequence in seen:
                continue
            check_in_vocabulary(max(sequence), vocab_size, self.name)
            if (most_tokens := most_tokens - len(sequence)) < 0:
                break
            seen.add(sequence)
            sequences.append(sequence)
        if not sequences:
            besides = " besides what calibration uses" if is_restricted else ""
            raise FileError(f"{self.name} holds too little text{besides}")
        return Sample(self.name, sequences)

    def _sequences(self, tokenizer: Tokenizer, length: int) -> Iterator[tuple[int, ...]]:
        for document in self.documents:
            yield from cut_sequences(_encode(document, tokenizer), length, tokenizer)


def cut_sequences(ids: list[int], length: int, tokenizer: Tokenizer) -> Iterator[tuple[int, ...]]:
    """Each repeats the text's BOS, as a model that was trained with one does badly without it."""
    first = ids[:1] if ids[:1] == [tokenizer.hf.bos_token_id] else []
    step = length - len(first)
    for start in range(len(first), len(ids), step):
        yield (*first, *ids[start : start + step])


def require_tokenizer(folder: Path) -> None:
    """`Tokenizer`'s own refusal would advise settings that these commands do not take."""
    if not has_tokenizer(folder):
        raise ModelError(f"{folder} has no tokenizer, so the model cannot be run on text")


def check_in_vocabulary(highest_id: int, vocab_size: int, where: str) -> None:
    if highest_id >= vocab_size:
        raise ModelError(
            f"the tokenizer gives the id {highest_id} for {where}, "
            f"but the model has only {vocab_size} tokens"
        )


def _read_record(where: str, record: dict[str, Any]) -> Document:
    if not record.keys() & _FIELDS:
        raise FileError(
            f"{where}: needs one of {', '.join(_FIELDS)}, but has {brief(list(record))}"
        )
    for field, kind in _FIELDS.items():
        content: Any = record.get(field)
        if content in (None, "", []):  # as table exporters write an empty cell
            continue
        if not isinstance(content, kind):
            expected = "string" if kind is str else "list"
            raise FileError(f"{where}: {field} must be a {expected}, not {brief(content)}")
        if kind is list and any(map(has_visuals, content)):
            raise FileError(f"{where}: has an image or a video, but only text can be used here")
        return Document(where, content.strip() if kind is str else content)
    return Document(where, "")


def has_visuals(message: Any) -> bool:
    parts = message.get("content") if isinstance(message, dict) else None
    return isinstance(parts, list) and any(
        isinstance(part, dict) and str(part.get("type")).startswith(("image", "video"))
        for part in parts
    )


def _encode(document: Document, tokenizer: Tokenizer) -> list[int]:
    try:
        if isinstance(document.content, str):
            return tokenizer.encode(document.content[:_MOST_CHARACTERS])
        return tokenizer.encode_chat(document.content, add_generation_prompt=False)[1]
    except RequestError as error:
        raise FileError(f"{document.where}: {error}") from None
