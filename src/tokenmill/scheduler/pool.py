"""The page ids of the KV cache: who holds them, and what the idle ones still contain."""

from collections import OrderedDict
from collections.abc import Iterable

PageKey = tuple[int, bytes]  # a cache group, and the digest of all tokens up to the page's end


class PagePool:
    """Counts references to pages, and finds published pages by their content.

    A published page that nobody holds counts as free, but keeps its content until the blank
    pages have run out. Then the one released longest ago goes first.
    """

    def __init__(self, num_pages: int) -> None:
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[PageKey, int] = {}
        self._key_of: dict[int, PageKey] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def count_idle(self, pages: Iterable[int]) -> int:
        """How many of these published pages count as free."""
        return sum(page in self._idle for page in pages)

    def count_holders(self, page: int) -> int:
        return self._holders[page]

    def allocate(self) -> int:
        """Take a free page to write to."""
        if not self._blank:
            self._unpublish(next(iter(self._idle)))
        page = self._blank.pop()
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        """Take a published page to read from."""
        self._idle.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._key_of:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def find(self, key: PageKey) -> int | None:
        return self._page_of.get(key)

    def publish(self, page: int, key: PageKey) -> None:
        """Offer a full page for sharing, unless a copy of it is in use. An idle copy gives way."""
        if (older := self._page_of.get(key)) is not None:
            if older not in self._idle:
                return
            self._unpublish(older)
        self._page_of[key] = page
        self._key_of[page] = key

    def unpublish_all(self) -> None:
        for page in list(self._key_of):
            self._unpublish(page)

    def _unpublish(self, page: int) -> None:
        del self._page_of[self._key_of.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)
