"""Finding stop strings in text that arrives piece by piece."""

from collections.abc import Sequence


class StopStringFilter:
    """Passes text through, holding back any ending that may turn out to start a stop string."""

    def __init__(self, stop_strings: Sequence[str], *, include_match: bool) -> None:
        self.match: str | None = None
        self._stop_strings = stop_strings
        self._include_match = include_match
        self._held = ""

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now certain to be output. Sets `match` if a stop string ends it."""
        text = self._held + piece
        if may_stop and (found := self._first_match(text)):
            end, start, self.match = found
            self._held = ""
            return text[: end if self._include_match else start]
        certain = min(_possible_start(text, stop) for stop in self._stop_strings)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """Releases a near miss when generation ends."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int, str] | None:
        """(end, start, stop string). The first to end wins, wherever the tokens were cut."""
        matches = []
        for stop in self._stop_strings:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return min(matches, default=None)


def _possible_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
