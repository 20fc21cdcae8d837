"""One request's pictures, in parts that any thread may make."""

import threading
from collections import deque
from collections.abc import Callable

from tokenmill.engine.visuals.sketch import Sketch
from tokenmill.errors import RequestError
from tokenmill.media.assembly import Assembly
from tokenmill.media.pictures import Media, Picture

Outcome = Media | RequestError
Deliver = Callable[[Outcome], object]
Part = tuple[int, int]  # an attachment, and which picture of a video; 0 for all of an image


class Commission:
    """Once its pictures are delivered or unwanted, it holds no image."""

    def __init__(self, sketch: Sketch, deliver: Deliver, priority: int, size: int) -> None:
        self.priority, self.size = priority, size
        self.untaken: deque[Part] = deque(
            (index, picture)
            for index, each in enumerate(sketch.attachments)
            for picture in range(-(-len(each.frames) // each.recipe.frames_together))
        )
        self._parts = len(self.untaken)
        self._work: tuple[Sketch, Deliver] | None = sketch, deliver
        self._done: dict[Part, list[Picture] | RequestError] = {}
        self._assembly: Assembly | None = None
        self._lock = threading.Lock()

    @property
    def is_wanted(self) -> bool:
        return self._work is not None

    def drop(self) -> None:
        with self._lock:
            self._work, self._done = None, {}

    def paint(self, part: Part) -> None:
        if (work := self._work) is None:
            return
        (sketch, _), (index, picture) = work, part
        attachment = sketch.attachments[index]
        together = attachment.recipe.frames_together
        frames = attachment.frames[picture * together : (picture + 1) * together]
        result: list[Picture] | RequestError
        try:
            self._assembly = self._assembly or sketch.assemble()
            result = self._assembly.pictures(index, (each.decode() for each in frames), picture)
        except RequestError as error:
            result = RequestError(str(error))  # without its frames, which hold pixels
        except Exception as fault:
            result = RequestError(f"{attachment.name}: it cannot be resized: {_describe(fault)}")
        self.finish(part, result)

    def finish(self, part: Part, result: list[Picture] | RequestError) -> None:
        """The last part to finish delivers them all, or the prompt's first error."""
        with self._lock:
            if self._work is None:
                return
            self._done[part] = result
            if len(self._done) < self._parts:
                return
            (_, deliver), done = self._work, self._done
            self._work, self._done = None, {}
        deliver(self._outcome([done[part] for part in sorted(done)]))

    def _outcome(self, parts: list[list[Picture] | RequestError]) -> Outcome:
        pictures: list[Picture] = []
        for part in parts:
            if isinstance(part, RequestError):
                return part
            pictures += part
        assert self._assembly is not None
        try:
            return self._assembly.media(pictures)
        except Exception as fault:  # or the request would wait for ever
            return RequestError(f"the images cannot be placed: {_describe(fault)}")


def _describe(fault: Exception) -> str:
    return f"{type(fault).__name__}: {fault}"
