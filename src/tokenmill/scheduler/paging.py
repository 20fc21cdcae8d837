"""Each sequence's page tables: growth, windows and prefix reuse."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import chain

from tokenmill.config.window import Window
from tokenmill.scheduler.geometry import Windows, count_pages, first_visible_page, peak_pages
from tokenmill.scheduler.pool import PagePool
from tokenmill.scheduler.sequence import Sequence

NO_PAGE = -1  # a table entry that has slid out of its group's window


class Pager:
    """Keeps one page table per sequence and cache group, all over one pool.

    Methods that fill table entries append them to `writes` as (group, row, index, page).
    Only full pages are shared and a sequence resumes at a page boundary, so a shared page is
    never written again.

    Every sequence holds `lookahead` more positions than it is known to need, for drafts. With
    `sees_next_token`, what is cached for a position also depends on the token after it.
    """

    def __init__(
        self,
        pool: PagePool,
        *,
        page_size: int,
        windows: Windows,
        max_chunk: int,
        reuse: bool,
        lookahead: int = 0,
        sees_next_token: bool = False,
    ) -> None:
        self._pool = pool
        self._page_size = page_size
        self._windows = windows
        self._max_chunk = max_chunk + lookahead
        self._reuse = reuse
        self._lookahead = lookahead
        self._overhang = int(sees_next_token)  # tokens after a page that its digest covers

    def find_prefix(self, sequence: Sequence, max_tokens: int) -> int:
        """How many leading pages, within `max_tokens`, the sequence need not compute."""
        if not self._reuse:
            return 0
        num_pages = max_tokens // self._page_size
        self._extend_digests(sequence, num_pages)
        # Every prefix that ends after a gap, up to the one tried, needs the missing page too.
        while (gap := self._find_gap(sequence, num_pages)) is not None:
            num_pages = gap
        return num_pages

    def pages_to_prefill(self, sequence: Sequence, prefix_pages: int) -> int:
        """The most free pages that computing all known tokens after that prefix will take."""
        length = len(sequence.tokens) + self._lookahead
        new = count_pages(length, self._page_size) - prefix_pages
        total = 0
        for group, window in enumerate(self._windows):
            revived = self._pool.count_idle(self._cached_pages(sequence, group, prefix_pages))
            peak = peak_pages(length, self._page_size, window, self._max_chunk)
            total += min(new + revived, peak)
        return total

    def gains(
        self, sequence: Sequence, prefix_pages: int, others: Iterable[Sequence]
    ) -> Iterator[tuple[Sequence, int]]:
        """If `others` left one after another: how many free pages each would win the sequence.

        A shared page is won with its last holder, and a page of the sequence's own prefix never.
        """
        prefix = (self._cached_pages(sequence, g, prefix_pages) for g in range(len(self._windows)))
        no_gain = {NO_PAGE, *chain.from_iterable(prefix)}
        releases: Counter[int] = Counter()
        for other in others:
            pages = set().union(*other.page_tables) - no_gain
            releases.update(pages)
            yield other, sum(releases[page] == self._pool.count_holders(page) for page in pages)

    def attach(self, sequence: Sequence, prefix_pages: int, writes: list[int]) -> None:
        """Start the sequence's tables with the prefix that `find_prefix` has just found."""
        for group in range(len(self._windows)):
            pages = self._cached_pages(sequence, group, prefix_pages)
            first = prefix_pages - len(pages)
            sequence.page_tables.append([NO_PAGE] * first + pages)
            for index, page in enumerate(pages, first):
                self._pool.share(page)
                writes += (group, sequence.row, index, page)
        sequence.num_published = prefix_pages
        sequence.num_computed = prefix_pages * self._page_size

    def try_reserve(self, sequence: Sequence, stop: int, writes: list[int]) -> bool:
        """Ready the tables for a step that computes up to `stop`; take all its pages or none."""
        self.publish(sequence)
        self._slide_windows(sequence)
        tables = sequence.page_tables
        missing = range(len(tables[0]), count_pages(stop + self._lookahead, self._page_size))
        if len(missing) * len(tables) > self._pool.num_free:
            return False
        for group, table in enumerate(tables):
            for index in missing:
                page = self._pool.allocate()
                table.append(page)
                writes += (group, sequence.row, index, page)
        return True

    def next_change(self, sequence: Sequence) -> int:
        """After `try_reserve`: the first position whose step will add a page or drop one."""
        position = len(sequence.page_tables[0]) * self._page_size - self._lookahead
        for window in self._windows:
            if window is not None:
                oldest = first_visible_page(sequence.num_computed, self._page_size, window)
                position = min(position, window.first_blind_to((oldest + 1) * self._page_size - 1))
        return position

    def publish(self, sequence: Sequence) -> None:
        """Enter in the prefix cache the pages that planned steps fill with confirmed tokens."""
        confirmed = len(sequence.tokens) - self._overhang
        num_full = min(sequence.num_computed, confirmed) // self._page_size
        if not self._reuse or num_full == sequence.num_published:
            return
        self._extend_digests(sequence, num_full)
        for group, table in enumerate(sequence.page_tables):
            for index in range(sequence.num_published, num_full):
                if table[index] != NO_PAGE:  # it may have slid out before its next token came
                    self._pool.publish(table[index], (group, sequence.digests[index]))
        sequence.num_published = num_full

    def detach(self, sequence: Sequence) -> None:
        """Give back all pages, the last first: a tail is useless once its head is evicted."""
        self.publish(sequence)
        for pages in zip(*map(reversed, sequence.page_tables), strict=True):
            for page in pages:
                if page != NO_PAGE:
                    self._pool.release(page)
        sequence.page_tables = []
        sequence.num_computed = 0

    def _slide_windows(self, sequence: Sequence) -> None:
        for table, window in zip(sequence.page_tables, self._windows, strict=True):
            index = first_visible_page(sequence.num_computed, self._page_size, window) - 1
            while index >= 0 and table[index] != NO_PAGE:
                self._pool.release(table[index])
                table[index] = NO_PAGE
                index -= 1

    def _find_gap(self, sequence: Sequence, prefix_pages: int) -> int | None:
        """The index of a page that resuming after this prefix needs and the cache lacks."""
        for group, window in enumerate(self._windows):
            pages = self._cached_pages(sequence, group, prefix_pages)
            end = self._first_needed(prefix_pages, window) + len(pages)
            if end < prefix_pages:
                return end
        return None

    def _cached_pages(self, sequence: Sequence, group: int, prefix_pages: int) -> list[int]:
        """The pages of this prefix that the next position attends to, up to the first miss."""
        pages = []
        for index in range(self._first_needed(prefix_pages, self._windows[group]), prefix_pages):
            page = self._pool.find((group, sequence.digests[index]))
            if page is None:
                break
            pages.append(page)
        return pages

    def _first_needed(self, prefix_pages: int, window: Window | None) -> int:
        return first_visible_page(prefix_pages * self._page_size, self._page_size, window)

    def _extend_digests(self, sequence: Sequence, num_pages: int) -> None:
        """Chain a cryptographic hash, so that nobody can forge a hit on another's pages."""
        digests, size, media = sequence.digests, self._page_size, sequence.spec.media
        digest = digests[-1] if digests else _first_digest(sequence.spec.cache_salt)
        for start in range(len(digests) * size, num_pages * size, size):
            tokens = sequence.tokens[start : start + size + self._overhang]
            page_bytes = array("I", tokens).tobytes()
            if media is not None:
                page_bytes += media.fingerprint(start, start + size)
            digest = sha256(digest + page_bytes).digest()
            digests.append(digest)


def _first_digest(salt: bytes) -> bytes:
    """Hashed once, a salt made of a digest and a page would pass for a link of another chain."""
    return sha256(sha256(salt).digest()).digest()
