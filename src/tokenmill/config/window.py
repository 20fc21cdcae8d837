"""How far back a layer attends. The scheduler frees pages by the rule that the kernels mask by."""

from dataclasses import dataclass
from typing import Any, TypeVar

Position = TypeVar("Position", bound=Any)  # an integer, or an array of them


@dataclass(frozen=True)
class Window:
    """A token sees at most `size` positions, its own included."""

    size: int
    slides: bool = True  # if not, the sequence is cut into chunks, and a token sees only its own

    def first_seen(self, position: Position) -> Position:
        if not self.slides:
            start: Position = position - position % self.size
        else:
            start = (position + 1 - self.size) * (position >= self.size)
        return start

    def first_blind_to(self, position: int) -> int:
        """The first later position that does not see this one."""
        return (position if self.slides else self.first_seen(position)) + self.size
