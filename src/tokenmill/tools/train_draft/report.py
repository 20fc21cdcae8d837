"""What was trained and how well it drafts: for the terminal, and in files beside the head."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenmill.tools.rows import format_rows
from tokenmill.tools.train_draft.acceptance import DRAFTS, Acceptance
from tokenmill.tools.train_draft.examples import Example
from tokenmill.tools.train_draft.recipe import DataRecipe, TrainingRecipe
from tokenmill.tools.train_draft.shape import HeadShape

FORMAT, VERSION = "tokenmill-draft-report", 1


@dataclass(frozen=True, kw_only=True)
class Report:
    target: str
    dtype: str  # of the target
    data: DataRecipe
    training: TrainingRecipe  # with its defaults worked out
    shape: HeadShape
    examples: int
    tokens: int  # drafted, in one epoch
    steps: int
    held_out: Sequence[Example]
    acceptance: Acceptance

    def write(self, folder: Path) -> None:
        acceptance = self.acceptance
        summary = {
            "format": FORMAT,
            "version": VERSION,
            "target": self.target,
            "dtype": self.dtype,
            "options": asdict(self.data) | asdict(self.training),
            "examples": self.examples,
            "tokens": self.tokens,
            "steps": self.steps,
            "num_speculative_tokens": DRAFTS,
            "acceptance_length": acceptance.mean,
            "pooled_acceptance_length": acceptance.pooled,
            "repeated_4gram_share": acceptance.repeated_share,
            "held_out": [
                {"output_tokens": each.tokens + 1, "decode_steps": each.steps}
                for each in acceptance.requests
            ],
        }
        (folder / "report.json").write_text(json.dumps(summary, indent=2) + "\n")
        with (folder / "held_out.jsonl").open("w") as file:
            for example in self.held_out:
                most = min(self.data.max_tokens, self.data.max_length - len(example.prompt))
                line = {"prompt_token_ids": example.prompt.tolist(), "max_tokens": most}
                print(json.dumps(line | {"temperature": 0}), file=file)

    def format(self, folder: Path) -> str:
        shape, acceptance = self.shape, self.acceptance
        answered = sum(each.tokens + 1 for each in acceptance.requests)
        rows = {
            "Wrote": str(folder),
            "Head": f"{shape.weights / 1e6:,.1f}M weights, drafting {shape.draft_vocab_size:,} of "
            f"{shape.vocab_size:,} tokens",
            "Trained on": f"{self.tokens:,} tokens of {self.examples:,} examples, "
            f"{self.training.epochs} epoch(s), {self.steps:,} steps",
            "Held out": f"{len(self.held_out):,} prompts, answered greedily in {answered:,} tokens",
            "Acceptance length": f"{acceptance.mean:.3f} with {DRAFTS} drafts a step "
            f"({acceptance.pooled:.3f} over all steps)",
            "Repeated 4-grams": f"{acceptance.repeated_share:.1%}",
        }
        return format_rows(rows, label_width=19)
