"""The steps of training a head, with every cheap check before the download."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

import torch

from tokenmill.errors import ModelError
from tokenmill.layers.rope import longest_context
from tokenmill.models.cost import format_name
from tokenmill.tools.destination import Destination
from tokenmill.tools.interrupts import Interrupts
from tokenmill.tools.logits import Scorer, TooLargeError, open_scorer
from tokenmill.tools.train_draft.answers import answer_all
from tokenmill.tools.train_draft.checkpoint import Checkpoint
from tokenmill.tools.train_draft.dataset import Dataset, encode_all
from tokenmill.tools.train_draft.examples import Encoder, Example
from tokenmill.tools.train_draft.layout import write_head
from tokenmill.tools.train_draft.loop import Loop
from tokenmill.tools.train_draft.recipe import DataRecipe, TrainingRecipe
from tokenmill.tools.train_draft.records import Record
from tokenmill.tools.train_draft.report import Report
from tokenmill.tools.train_draft.schedule import default_learning_rate, plan_steps
from tokenmill.tools.train_draft.shape import HeadShape
from tokenmill.tools.train_draft.target import Target
from tokenmill.tools.train_draft.teacher import Teacher, choose_vocabulary
from tokenmill.tools.train_draft.trainer import Trainer

_DISK_BYTES_PER_WEIGHT = 24  # it and two moments in float32, in a checkpoint and its successor


class TrainDraftJob:
    """Making one runs the cheap checks. Then `prepare`, and then `run`."""

    def __init__(
        self,
        target: Target,
        destination: Destination,
        checkpoint: Checkpoint,
        data: DataRecipe,
        training: TrainingRecipe,
    ) -> None:
        self._target, self._destination, self._checkpoint = target, destination, checkpoint
        self._shape = shape = HeadShape.for_target(target.config, training.draft_vocab_size)
        self._context = longest_context(target.config)
        self._data = replace(data, max_length=min(data.max_length, self._context))
        self._rate = training.learning_rate or default_learning_rate(shape.hidden)
        self._training = replace(
            training, learning_rate=self._rate, draft_vocab_size=shape.draft_vocab_size
        )
        destination.protect(path for path in target.folder.iterdir() if path.is_file())
        checkpoint.check_options(asdict(self._data), asdict(self._training))
        destination.check_room(_DISK_BYTES_PER_WEIGHT * shape.weights - checkpoint.state_bytes)

    def prepare(self, records: Sequence[Record], source: str) -> Dataset:
        target = self._target
        encoder = Encoder(target.tokenizer, target.eos_ids, self._data, self._checkpoint.started)
        examples = encode_all(records, encoder, self._shape.vocab_size)
        return Dataset.split(examples, source, regenerate=self._data.regenerate)

    def run(self, dataset: Dataset, interrupts: Interrupts, tell: Callable[[str], None]) -> Report:
        target, checkpoint, shape = self._target, self._checkpoint, self._shape
        target.download()
        checkpoint.begin(asdict(self._data) | {"model": target.digest(), "data": dataset.digest()})
        examples, held_out = self._answer(dataset, tell)
        steps = plan_steps(examples, self._training.epochs, self._rate)
        with self._opening_target() as scorer:
            state = checkpoint.read_state()
            vocabulary = state["vocabulary"] if state else choose_vocabulary(examples, shape)
            teacher = Teacher(scorer, shape, vocabulary)
            trainer = Trainer(teacher, shape, self._training.unroll_steps)
            if state:
                trainer.restore(state)
                tell(f"Resuming after step {trainer.steps_done:,} of {len(steps):,}")
            else:
                trainer.start(steps[0].examples)
            del state

            def save() -> None:
                checkpoint.save_state(trainer.state(), asdict(self._training))

            report = Report(
                target=target.name,
                dtype=format_name(scorer.dtype),
                data=self._data,
                training=self._training,
                shape=shape,
                examples=len(examples),
                tokens=sum(each.lessons for each in examples),
                steps=len(steps),
                held_out=held_out,
                acceptance=Loop(trainer, steps, save, interrupts, tell).run(held_out),
            )
            with interrupts.held():
                with self._destination.writing() as folder:
                    write_head(folder, trainer.head, vocabulary, trainer.dtype, self._context)
                    report.write(folder)
                checkpoint.remove()
        return report

    def _answer(
        self, dataset: Dataset, tell: Callable[[str], None]
    ) -> tuple[list[Example], list[Example]]:
        """The examples to learn, and the held-out ones."""
        prompts, count = [*dataset.held_out, *dataset.unanswered], len(dataset.held_out)
        answered = answer_all(prompts, self._target, self._data, self._checkpoint, tell)
        examples = [*dataset.given, *(each for each in answered[count:] if each.answers)]
        held_out = [each for each in answered[:count] if each.answers]
        if not (examples and held_out):
            raise ModelError(
                f"the model ends its answer to every {'held-out' if examples else 'training'} "
                "prompt with the first token, which leaves nothing to draft"
            )
        return examples, held_out

    @contextmanager
    def _opening_target(self) -> Iterator[Scorer]:
        target, is_open = self._target, False
        try:
            with (
                open_scorer(target.folder, target.settings, self._data.max_length) as scorer,
                torch.inference_mode(False),
            ):
                is_open = True
                yield scorer
        except TooLargeError:
            if not is_open:
                raise
            raise TooLargeError(
                "the model fits in memory, but not with the head's training; lower --unroll-steps "
                "or --draft-vocab-size, which keeps the model's answers, or else lower "
                "--max-length or use a quantized model"
            ) from None
