"""A model's tokenizer, reduced to what the engine needs."""

from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from tokenmill.errors import ModelError, RequestError
from tokenmill.text.chat import Message, render_chat
from tokenmill.text.processor_template import read_processor_template

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """Safe to share between threads. Ids from `size` up do not exist, and decode to nothing."""

    def __init__(self, folder: Path, *, trust_remote_code: bool) -> None:
        self.hf: Any = _load(Path(folder), trust_remote_code)
        self.hf.chat_template = read_processor_template(Path(folder)) or self.hf.chat_template
        vocabulary = self.hf.get_vocab().values()
        self.size: int = max(vocabulary, default=0) + 1  # len() falls short if ids skip
        self.eos_token_id: int | None = self.hf.eos_token_id
        added = self.hf.added_tokens_decoder
        special = frozenset(token for token in added if added[token].special)
        self.special_ids: frozenset[int] = special.union(self.hf.all_special_ids)
        if self.special_ids.union(added).issuperset(vocabulary):  # transformers made an empty one
            raise ModelError(
                f"the tokenizer in {folder} has no vocabulary: tokenizer.json seems to be missing"
            )
        # Going through transformers costs up to several times what the Rust tokenizer does.
        self._backend = getattr(self.hf, "backend_tokenizer", None)
        self._is_plain = type(self.hf).__name__ == "TokenizersBackend"  # no code of its own
        bos = self.hf.bos_token_id
        self._added_bos = bos if self.hf.encode("")[:1] == [bos] else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def encode_batch(
        self, texts: Sequence[str], *, add_special_tokens: bool = True
    ) -> list[list[int]]:
        if not texts:
            return []
        for text in texts:
            check_unicode(text)
        encoded: list[list[int]]
        backend = self._backend
        # Whoever has used `hf` may have left truncation or padding switched on.
        if self._is_plain and backend and not (backend.truncation or backend.padding):
            encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
            encoded = [each.ids for each in encodings]
        else:
            encoded = self.hf(
                list(texts),
                add_special_tokens=add_special_tokens,
                return_attention_mask=False,
                verbose=False,
            )["input_ids"]
        if add_special_tokens:
            for ids in encoded:
                if ids[:2] == [self._added_bos] * 2:  # the text already began with one
                    del ids[0]
        return encoded

    def encode_chat(
        self, messages: Sequence[Message], **template_options: Any
    ) -> tuple[str, list[int]]:
        """The conversation as text and as ids. The template alone decides on special tokens."""
        text = render_chat(self.hf, messages, **template_options)
        return text, self.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        shown = self.shown(ids, self.special_ids if skip_special_tokens else ())
        if self._backend is None:
            return str(self.hf.decode(shown, clean_up_tokenization_spaces=False))
        return str(self._backend.decode(shown, skip_special_tokens=False))

    def shown(self, ids: Sequence[int], hidden: Container[int]) -> list[int]:
        """Those of `ids` that exist and are not `hidden`."""
        size = self.size
        return [token for token in ids if 0 <= token < size and token not in hidden]


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def check_unicode(text: str) -> None:
    """Python strings can hold half a surrogate pair, which the Rust tokenizer cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the prompt is not valid Unicode: character {error.start} is "
            f"the lone surrogate U+{ord(text[error.start]):04X}"
        ) from None


def _load(folder: Path, trust_remote_code: bool) -> Any:
    import transformers  # takes seconds, so only once a tokenizer is really wanted

    if not has_tokenizer(folder):
        raise ModelError(
            f"{folder} has no tokenizer: name one with the setting `tokenizer`, "
            "or set `skip_tokenizer_init` and pass token ids"
        )
    has_own_code = trust_remote_code and any(folder.glob("tokeniz*.py"))
    try:
        if (folder / "tokenizer.json").is_file() and not has_own_code:
            # The class that tokenizer_config.json names would rebuild the pipeline its own way.
            # That name is sometimes wrong, and spaces are then lost.
            return transformers.TokenizersBackend.from_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the Rust library raises plain Exception
        reason = " ".join(str(error).split())
        raise ModelError(f"cannot load the tokenizer in {folder}: {reason}") from error
