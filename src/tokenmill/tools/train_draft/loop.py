"""Running the steps, with progress and checkpoints."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from statistics import fmean

from tokenmill.runner.memory import is_out_of_memory
from tokenmill.tools.interrupts import STOPS, Interrupts
from tokenmill.tools.progress import progress_bar
from tokenmill.tools.train_draft.acceptance import Acceptance
from tokenmill.tools.train_draft.examples import Example
from tokenmill.tools.train_draft.schedule import Step
from tokenmill.tools.train_draft.trainer import Trainer

SAVE_EVERY_S = 600.0
_TELL_EVERY_S = 60.0  # for logs, which get no bar


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        steps: Sequence[Step],
        save: Callable[[], None],
        interrupts: Interrupts,
        tell: Callable[[str], None],
    ) -> None:
        self._trainer, self._steps = trainer, steps
        self._save, self._interrupts, self._tell = save, interrupts, tell
        self._steps_saved = trainer.steps_done
        self._saved_at = time.monotonic()

    def run(self, held_out: Sequence[Example]) -> Acceptance:
        """From the trainer's next step to the end. Each epoch ends with an evaluation."""
        epochs = self._steps[-1].epoch
        first = self._steps[min(self._trainer.steps_done, len(self._steps) - 1)].epoch
        try:
            for epoch in range(first, epochs + 1):
                self._run_epoch(epoch, f"Epoch {epoch} of {epochs}")
                self._save_if_new()
                acceptance = self._trainer.evaluate(held_out)
                self._tell(f"Epoch {epoch} of {epochs}: acceptance length {acceptance.mean:.3f}")
        except STOPS:
            self._save_if_new()
            raise
        except RuntimeError as error:
            if is_out_of_memory(error):
                self._save_if_new()
            raise
        return acceptance

    def _run_epoch(self, epoch: int, title: str) -> None:
        trainer, will_recur = self._trainer, epoch < self._steps[-1].epoch
        steps = [step for step in self._steps[trainer.steps_done :] if step.epoch == epoch]
        losses, told_at = [], time.monotonic()
        with progress_bar(title, sum(step.tokens for step in steps), "tok") as progress:
            for step in steps:
                losses.append(trainer.find_gradients(step, will_recur=will_recur))
                with self._interrupts.held():
                    trainer.update(step)
                progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
                progress.update(step.tokens)
                now = time.monotonic()
                if now - self._saved_at >= SAVE_EVERY_S:
                    self._save_if_new()
                if progress.disable and now - told_at >= _TELL_EVERY_S:
                    self._tell(f"{title}: {self._describe(losses, now - told_at)}")
                    losses, told_at = [], now

    def _describe(self, losses: list[float], seconds: float) -> str:
        done, total = self._trainer.steps_done, len(self._steps)
        left = timedelta(seconds=round((total - done) * seconds / len(losses)))
        return f"step {done:,} of {total:,}, loss {fmean(losses):.3f}, {left} left at this pace"

    def _save_if_new(self) -> None:
        if self._trainer.steps_done > self._steps_saved:
            with self._interrupts.held():
                self._save()
                self._steps_saved, self._saved_at = self._trainer.steps_done, time.monotonic()
