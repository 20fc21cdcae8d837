"""What one step of the engine tells its caller. Another process can read it without torch."""

from dataclasses import dataclass, field

from tokenmill.runner.scores import PromptLogprobs, TokenLogprobs
from tokenmill.scheduler.news import NewToken


@dataclass(frozen=True)
class StepReport:
    tokens: list[NewToken]
    logprobs: TokenLogprobs | None  # its rows go by `NewToken.index`
    prompt_logprobs: list[PromptLogprobs]  # after a preemption, a position can come again
    admitted: list[int] = field(default_factory=list)  # ids whose first step has just been launched
    launch_time: float = 0.0  # `time.monotonic()` when that step was planned
    # Sequences dropped for a fault of their own, with a message for the user. They follow `tokens`.
    failures: list[tuple[int, str]] = field(default_factory=list)
    # By sparse layer, (max - mean) / mean of the ranks' tokens. Empty unless just measured.
    imbalance: dict[int, float] = field(default_factory=dict)

    @property
    def has_news(self) -> bool:
        return bool(self.tokens or self.prompt_logprobs or self.admitted or self.failures)
