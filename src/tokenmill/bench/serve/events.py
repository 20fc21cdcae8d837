"""Server-sent events, from bytes that may be cut anywhere."""

from codecs import BOM_UTF8

_WANTED_TYPES = (b"", b"message", b"error")  # not keep-alive pings


class EventDecoder:
    def __init__(self) -> None:
        self._partial_line = b""
        self._after_cr = False
        self._type = b""
        self._data: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        """The data of each event that `received` completes."""
        if self._after_cr:
            received = received.removeprefix(b"\n")
        self._after_cr = received.endswith(b"\r")
        lines = (self._partial_line + received).splitlines()
        self._partial_line = lines.pop() if lines and not received.endswith((b"\n", b"\r")) else b""

        events = []
        for line in lines:
            name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
            if name == b"data":
                self._data.append(value.removeprefix(b" "))
            elif name == b"event":
                self._type = value.strip()
            elif not line:
                if self._data and self._type in _WANTED_TYPES:
                    events.append(b"\n".join(self._data))
                self._type, self._data = b"", []
        return events
