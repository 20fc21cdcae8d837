"""A vision model's chat template is its processor's, and the tokenizer's may know only text."""

from pathlib import Path

from tokenmill.checkpoint.json_files import read_json

# In transformers' order. The next, chat_template.jinja, is read by the tokenizer itself.
_FILES = ("processor_config.json", "chat_template.json")


def read_processor_template(folder: Path) -> str | None:
    for path in (folder / name for name in _FILES):
        if path.is_file() and isinstance(template := read_json(path).get("chat_template"), str):
            return template
    return None
