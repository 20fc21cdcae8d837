"""Which tokens a sequence may generate, as plain data for the engine."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Constraint:
    """A token must pass all three."""

    grammar: str | None = None  # in llguidance's JSON, known to compile
    allowed_token_ids: tuple[int, ...] | None = None
    # The last token of each is masked whenever the output so far ends with the others.
    banned: tuple[tuple[int, ...], ...] = ()
