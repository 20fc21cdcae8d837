"""`tokenmill train-draft`: train an EAGLE-3 head, and report its acceptance."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.flags import ModelArgument, OutArgument, count_flag, file_flag
from tokenmill.cli.options import with_some_settings
from tokenmill.cli.terminal import show, tell
from tokenmill.cli.torchrun import refuse_several_ranks
from tokenmill.config.settings import Settings
from tokenmill.config.speculation import MOST_DRAFTS
from tokenmill.tools.destination import Destination
from tokenmill.tools.interrupts import STOPS, Interrupts
from tokenmill.tools.train_draft.checkpoint import Checkpoint
from tokenmill.tools.train_draft.recipe import DataRecipe, TrainingRecipe
from tokenmill.tools.train_draft.records import read_records


@with_some_settings("device", "dtype", "revision", "trust_remote_code")
def train_draft(
    model: ModelArgument,
    out: OutArgument,
    *,
    data: Annotated[
        Path, file_flag("Text, or JSONL with messages, conversations, text or prompt.")
    ],
    regenerate: Annotated[
        bool,
        typer.Option("--regenerate", help="Learn the model's own answers in place of the file's."),
    ] = False,
    max_tokens: Annotated[
        int, count_flag("Most tokens in an answer that the model writes.", least=2)
    ] = DataRecipe.max_tokens,
    max_length: Annotated[
        int, count_flag("Most tokens in an example, prompt included.", least=8)
    ] = DataRecipe.max_length,
    epochs: Annotated[int, count_flag("Passes over the data.")] = TrainingRecipe.epochs,
    learning_rate: Annotated[
        float | None,
        typer.Option(help="Its peak. Default: chosen for the model's width.", metavar="RATE"),
    ] = None,
    draft_vocab_size: Annotated[
        int, count_flag("How many of the commonest tokens the head can draft.", least=2)
    ] = TrainingRecipe.draft_vocab_size,
    unroll_steps: Annotated[
        int, count_flag("Drafts in a row that the head practises.", most=MOST_DRAFTS)
    ] = TrainingRecipe.unroll_steps,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from OUT.checkpoint, if it is there.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite", help="Replace a model in OUT and, without --resume, an unfinished run."
        ),
    ] = False,
    settings: dict[str, Any],
) -> None:
    """Train an EAGLE-3 head for speculative decoding, and report its acceptance."""
    refuse_several_ranks("train-draft")
    recipe = DataRecipe(regenerate=regenerate, max_tokens=max_tokens, max_length=max_length)
    training = TrainingRecipe(
        epochs=epochs,
        learning_rate=learning_rate,
        draft_vocab_size=draft_vocab_size,
        unroll_steps=unroll_steps,
    )
    with Interrupts() as interrupts:
        destination = Destination(out, [Path(model), data], overwrite=overwrite)
        checkpoint = Checkpoint(destination.path, resume=resume, overwrite=overwrite)
        records = read_records(data)

        from tokenmill.tools.train_draft.job import TrainDraftJob  # imports torch
        from tokenmill.tools.train_draft.target import Target

        target = Target(model, Settings(**settings))
        job = TrainDraftJob(target, destination, checkpoint, recipe, training)
        dataset = job.prepare(records, str(data))
        del records  # they outweigh their tokens
        try:
            report = job.run(dataset, interrupts, tell)
        except STOPS:
            if checkpoint.exists:
                tell(f"Stopped. With --resume, the command continues from {checkpoint.folder}")
            raise
    show(report.format(out))
