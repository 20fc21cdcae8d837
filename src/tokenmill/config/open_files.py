"""The process's limit on open files."""

from contextlib import suppress


def allow_many_connections() -> None:
    """The usual soft limit, 1,024 or 256, is less than one batch."""
    import resource  # Windows has none

    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
