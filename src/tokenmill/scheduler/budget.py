"""How many tokens a step may have."""

PATIENCE = 16  # steps that must succeed before the budget grows


class StepBudget:
    """Falls when a step runs out of memory, and grows back by a quarter at a time.

    Each fall costs all running sequences their pages. So when growth proves a mistake, the next
    try waits twice as long: under a lasting shortage, even the longest prompt gets through.
    """

    def __init__(self, most: int) -> None:
        self.tokens = most
        self._most = most
        self._patience = PATIENCE
        self._successes = 0
        self._has_grown = False

    def note_failure(self, step_tokens: int) -> None:
        self.tokens = max(step_tokens // 2, 1)
        if self._has_grown:
            self._patience *= 2
        self._successes, self._has_grown = 0, False

    def note_success(self) -> None:
        self._successes += 1
        if self._successes < self._patience:
            return
        self._successes, self._has_grown = 0, self.tokens < self._most
        if self._has_grown:
            self.tokens = min(self.tokens + self.tokens // 4 + 1, self._most)
        else:
            self._patience = max(self._patience // 2, PATIENCE)
