"""Which pages a step touches, and so how long a sequence can get."""

from bisect import bisect_right

from tokenmill.config.window import Window

# One entry for each cache group. With None, a position attends to everything before it.
Windows = tuple[Window | None, ...]


def count_pages(num_tokens: int, page_size: int) -> int:
    return -(-num_tokens // page_size)


def first_visible_page(position: int, page_size: int, window: Window | None) -> int:
    """The index of the oldest page that `position` attends to."""
    return 0 if window is None else window.first_seen(position) // page_size


def peak_pages(length: int, page_size: int, window: Window | None, max_chunk: int) -> int:
    """The most pages that one group of a sequence holds on its way to `length` tokens."""
    everything = count_pages(length, page_size)
    if window is None:
        return everything
    span = window.size - 1 + max_chunk
    # At worst the span starts in the last slot of a page.
    return min(everything, 1 + count_pages(span - 1, page_size))


def lookahead_of(max_drafts: int) -> int:
    """Positions that a decode may write beyond the one that the host knows of.

    The drafts of the step in flight may all stand, and its own drafts follow them.
    """
    return 2 * max_drafts


def longest_sequence(
    num_pages: int,
    page_size: int,
    windows: Windows,
    max_num_batched_tokens: int,
    limit: int,
    lookahead: int = 0,
) -> int:
    """The largest length up to `limit` that always fits when alone in the pool; 0 if none does."""
    max_chunk = max_num_batched_tokens + lookahead

    def pages_needed(length: int) -> int:
        return sum(peak_pages(length + lookahead, page_size, w, max_chunk) for w in windows)

    return bisect_right(range(1, limit + 1), num_pages, key=pages_needed)
