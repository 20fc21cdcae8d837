"""Small tokenizers of the two kinds that language models use."""

import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
WORDS = ["the", "cat", "sat", "on", "mat", "hello", "world"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}"
)


def write_sentencepiece(folder, **config):
    """As Llama 2's: a leading space is dropped, and rare characters are spelt in byte tokens."""
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *string.ascii_letters]
    tokenizer = _bpe(alphabet, space="▁", byte_fallback=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return _save(tokenizer, folder, config)


def write_byte_level(folder, **config):
    """As Llama 3's: any token may hold part of a character."""
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), space="Ġ", byte_fallback=False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _save(tokenizer, folder, config)


def _bpe(alphabet, *, space, byte_fallback):
    spaced = [space + word for word in WORDS]
    merges = [(word[:end], word[end]) for word in spaced for end in range(1, len(word))]
    merges = list(dict.fromkeys(merges))
    pieces = SPECIAL + alphabet + [left + right for left, right in merges]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=byte_fallback))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def _save(tokenizer, folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder
