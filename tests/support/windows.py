"""Windows of attention, by their definition."""

from tokenmill.config.window import Window


def chunks_of(size):
    return Window(size, slides=False)


def attended(position, window):
    if window is None:
        return range(position + 1)
    if window.slides:
        return range(max(0, position - window.size + 1), position + 1)
    return range(position // window.size * window.size, position + 1)
