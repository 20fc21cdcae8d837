"""An image between reading its header and decoding it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from PIL.Image import DecompressionBombError, Image

from tokenmill.errors import RequestError


@dataclass(frozen=True, slots=True)
class OpenImage:
    """Its size is that of the upright image, and within the limits. It holds no open file."""

    width: int
    height: int
    _decode: Callable[[], Image]

    def decode(self) -> Image:
        """In RGB, as a viewer shows it. It may be the caller's own image, so it is not to be
        changed. Nothing is kept: each call decodes anew."""
        image = self._decode()
        if image.size != (self.width, self.height):
            raise RequestError(
                f"the image was {self.width}x{self.height} when it was opened, and is "
                f"{image.width}x{image.height} now"
            )
        return image


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Pillow's readers meet a damaged file with exceptions of almost any type."""
    try:
        yield
    except RequestError:
        raise
    except DecompressionBombError:
        raise RequestError(f"{what} has more pixels than Pillow allows") from None
    except MemoryError:
        raise RequestError(f"there is not enough memory to decode {what}") from None
    except Exception as error:
        cause = str(error)[:100] or type(error).__name__
        raise RequestError(f"{what} is damaged or cut short ({cause})") from None
