"""The `tokenmill` command. Nothing here imports torch, so that --help answers at once."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tokenmill.cli import bench
from tokenmill.cli.balance import balance
from tokenmill.cli.chat import chat
from tokenmill.cli.eval import evaluate
from tokenmill.cli.generate import generate
from tokenmill.cli.quantize import quantize
from tokenmill.cli.serve import serve, spread_lists
from tokenmill.cli.terminal import set_up_logging, tell
from tokenmill.cli.train_draft import train_draft
from tokenmill.cli.verify import verify
from tokenmill.errors import TokenmillError
from tokenmill.version import __version__


class _GroupedHelp(TyperCommand):
    """Plain help under the panels' headings. Typer's boxes cut long flags short at 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                panel = getattr(parameter, "rich_help_panel", None)
                heading = panel or f"{parameter.param_type_name.title()}s"
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)


app = typer.Typer(
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # their local variables would hold prompts
    context_settings={
        "max_content_width": 100,
        "help_option_names": ["--help", "-h"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),  # TensorRT-LLM's spelling
    },
)
app.command()(generate)
app.command()(chat)
app.command()(serve)
app.command("eval")(evaluate)
app.command()(quantize)
app.command()(verify)
app.command()(train_draft)
app.command()(balance)
app.add_typer(bench.app, name="bench")
for _command in (*app.registered_commands, *bench.app.registered_commands):
    _command.cls = _GroupedHelp


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tokenmill {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    show_version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Run large language models, on a CPU or a GPU."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. Typer itself handles usage errors, Ctrl-C and a broken pipe."""
    set_up_logging(verbose=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console can show every answer
    try:
        app(spread_lists(sys.argv[1:] if arguments is None else arguments), prog_name="tokenmill")
    except TokenmillError as error:
        tell(f"error: {error}")
        sys.exit(1)
