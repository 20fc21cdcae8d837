"""What a user chooses about a run. Each field is the flag of the same name."""

import math
from dataclasses import dataclass

from tokenmill.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class DataRecipe:
    """Decides which tokens are learned, and so what the target must write first."""

    regenerate: bool = False
    max_tokens: int = 512
    max_length: int = 2048


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe:
    epochs: int = 3
    learning_rate: float | None = None
    draft_vocab_size: int = 32_000
    unroll_steps: int = 7

    def __post_init__(self) -> None:
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise SettingsError(f"--learning-rate must be above 0, not {self.learning_rate}")
