"""`tokenmill balance`: plan where experts go, from their recorded load."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from tokenmill.bench.saving import check_destinations, check_plot, save_plot
from tokenmill.cli.flags import count_flag, file_flag
from tokenmill.cli.terminal import show
from tokenmill.config.saving import replace_file
from tokenmill.errors import FileError

_MOST_RANKS = 1024


def balance(
    load: Annotated[
        list[Path],
        typer.Argument(
            help="Files that eplb_config's record_path made. They add up.",
            metavar="LOAD...",
            readable=False,
        ),
    ],
    *,
    ranks: Annotated[
        int, count_flag("The ranks that will hold the experts.", "--ranks", most=_MOST_RANKS)
    ],
    num_slots: Annotated[
        int | None,
        count_flag("Slots in each layer, on all ranks together. Default: as few as will do."),
    ] = None,
    num_redundant_experts: Annotated[
        int | None, count_flag("The same, as the number of spare slots.", least=0)
    ] = None,
    nodes: Annotated[
        int, count_flag("Machines. Each of the router's groups of experts stays on one.")
    ] = 1,
    output: Annotated[Path | None, file_flag("Write the plan, as YAML for --eplb-config.")] = None,
    plot: Annotated[
        Path | None, file_flag("Draw each rank's load before and after, as PNG, SVG or PDF.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --output.")] = False,
) -> None:
    """Plan which rank holds which experts, from their recorded load."""
    from tokenmill.balance.records import read_total_load  # imports NumPy
    from tokenmill.tools.balance.plan import Plan
    from tokenmill.tools.balance.report import format_report

    record = read_total_load(load)
    if not record.stacked().any():
        raise FileError(f"no tokens are recorded in {' or '.join(map(str, load))}")
    _check_outputs(output, plot, load, overwrite=overwrite)
    plan = Plan.make(
        record,
        ranks=ranks,
        nodes=nodes,
        num_slots=num_slots,
        num_redundant_experts=num_redundant_experts,
    )
    with ExitStack() as files:  # one output that fails must not cost the others
        if plot:
            from tokenmill.tools.balance.plot import draw  # imports matplotlib

            files.callback(lambda: save_plot(plot, draw(plan, record)))
        if output:
            files.callback(replace_file, output, plan.as_yaml().encode())
        show(format_report(plan, record))


def _check_outputs(
    output: Path | None, plot: Path | None, inputs: list[Path], *, overwrite: bool
) -> None:
    check_destinations({"--output": output, "--plot": plot}, inputs)
    if output and not overwrite and output.is_file() and output.stat().st_size:
        raise FileError(f"{output} is not empty; add --overwrite to replace it")
    if plot:
        check_plot(plot)
