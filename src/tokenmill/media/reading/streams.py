"""Reading what does not say how long it is."""

from io import BufferedIOBase, BytesIO

from tokenmill.media.reading.rules import MediaRules

_PIECE = 1 << 18


def read_all(stream: BufferedIOBase, rules: MediaRules) -> bytes:
    """Stops within a piece of the limit on bytes."""
    data = BytesIO()
    while piece := stream.read(_PIECE):
        data.write(piece)
        rules.check_bytes(data.tell())
    return data.getvalue()
