"""The setting `limit_mm_per_prompt`."""

from collections.abc import Mapping
from typing import Any

from tokenmill.config.declare import brief, unknown_key
from tokenmill.config.kinds import Integer, Unfit
from tokenmill.errors import SettingsError

DEFAULT_LIMITS = {"image": 32, "video": 4}
_COUNT = Integer(0)


def read_limits(given: Mapping[str, Any]) -> dict[str, int]:
    """vLLM also takes `{"count": 2, ...}` for a number, and a limit on audio, which is dropped."""
    limits = {}
    for modality, value in given.items():
        if modality not in (*DEFAULT_LIMITS, "audio"):
            raise SettingsError(unknown_key("limit_mm_per_prompt key", modality, DEFAULT_LIMITS))
        if modality == "audio" or (isinstance(value, Mapping) and "count" not in value):
            continue
        count = value["count"] if isinstance(value, Mapping) else value
        try:
            limits[modality] = _COUNT.check(count)
        except Unfit:
            raise SettingsError(
                f"limit_mm_per_prompt.{modality} must be {_COUNT.expected}, not {brief(value)}"
            ) from None
    return limits
