"""The code in the project's Markdown pages."""

import re
import shlex
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "examples/**/*.md")
    for path in sorted(ROOT.glob(pattern))
]
SHELLS = ("sh", "console")
_PLACEHOLDERS = {"FLAGS": ["--format", "fp8"]}


class Block(NamedTuple):
    page: str
    line: int
    heading: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


class Command(NamedTuple):
    words: list
    piped_from: str | None = None  # the FILE of `cat FILE | ...`

    def __str__(self):
        return " ".join(self.words)


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def inline_tokens(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def blocks_of(page):
    heading, tokens = "", tokens_of(page)
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[at + 1].content
        elif token.type in ("fence", "code_block"):
            yield Block(page, token.map[0] + 1, heading, token.info.strip(), token.content)


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def blocks_in(*languages):
    return [block for block in BLOCKS if block.language in languages]


def commands_of(block):
    """It knows as much of the shell as the pages use: variables, `cat FILE |` and `\\`."""
    lines = block.text.replace("\\\n", " ").splitlines()
    if block.language == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    variables = {}
    for line in lines:
        words = shlex.split(line, comments=True)
        words = [variables[word[1:]] if re.fullmatch(r"\$\w+", word) else word for word in words]
        while words and re.match(r"[A-Z_]+=", words[0]):
            name, _, variables[name] = words.pop(0).partition("=")
        if words[:1] == ["cat"] and words[2:3] == ["|"]:
            yield Command(words[3:], piped_from=words[1])
        elif words:
            yield Command(words)


def tokenmill_arguments(command):
    """None for another program."""
    match command.words:
        case ["tokenmill", *arguments]:
            pass
        case ["torchrun" | "python", *words] if ("-m", "tokenmill") in pairwise(words):
            arguments = words[words.index("tokenmill") + 1 :]
        case _:
            return None
    return [new for word in arguments for new in _PLACEHOLDERS.get(word, [word])]
