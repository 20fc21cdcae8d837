"""`tokenmill verify`: compare the engine with transformers, and exit non-zero on a mismatch."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.flags import ModelArgument, count_flag, file_flag
from tokenmill.cli.options import with_settings
from tokenmill.cli.terminal import show
from tokenmill.cli.torchrun import take_place_among_ranks
from tokenmill.tools.corpus import Corpus
from tokenmill.tools.verify.prompts import SHORTEST

MISMATCH = 3  # 1 is an error, and 2 a misuse


@with_settings
def verify(
    model: ModelArgument,
    *,
    text: Annotated[
        Path | None,
        file_flag(
            "Text, or JSONL with text, prompt or messages, to cut the prompts from. "
            "Default: Python's language reference."
        ),
    ] = None,
    length: Annotated[
        int, count_flag("Tokens in the longest prompt.", least=SHORTEST, most=1 << 20)
    ] = 500,
    settings: dict[str, Any],
) -> None:
    """Compare the engine's logits with transformers'. The exit code is 3 if they differ."""
    take_place_among_ranks(settings)
    corpus = Corpus.read(text) if text else None

    from tokenmill.tools.verify.job import verify_model  # imports torch
    from tokenmill.tools.verify.report import format_verification

    done = verify_model(model, settings, corpus, length)
    show(format_verification(done))
    if not done.matches:
        raise typer.Exit(MISMATCH)
