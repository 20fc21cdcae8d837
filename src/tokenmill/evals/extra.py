"""lm-eval is an extra, so it may be missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.errors import SettingsError

_REQUIREMENT = "lm-eval>=0.4.13,<0.5"


@contextmanager
def needing_lm_eval() -> Iterator[None]:
    """Around an import: if it fails for want of lm-eval, say what to install."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] not in ("lm_eval", "datasets"):
            raise
        raise SettingsError(f"eval needs lm-eval: pip install '{_REQUIREMENT}'") from None
