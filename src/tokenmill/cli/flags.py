"""The kinds of argument and flag that several commands declare."""

from pathlib import Path
from typing import Annotated, Any

import typer

MODEL_HELP = "A folder, or a name on the Hugging Face Hub."
ModelArgument = Annotated[str, typer.Argument(help=MODEL_HELP)]
OutArgument = Annotated[Path, typer.Argument(help="The folder to write.", readable=False)]


def file_flag(help: str) -> Any:
    return typer.Option(help=help, metavar="FILE", readable=False)  # our own errors say more


def count_flag(help: str, *names: str, least: int = 1, most: int | None = None) -> Any:
    return typer.Option(*names, help=help, metavar="N", min=least, max=most)
