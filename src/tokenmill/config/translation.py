"""Rules for what another engine's key means here, and applying a table of them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.config.declare import Option, brief, unknown_key
from tokenmill.config.kinds import Integer, Switch, Unfit
from tokenmill.errors import SettingsError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Same:
    """Another name for a setting."""

    setting: str


@dataclass(frozen=True)
class Opposite:
    """A switch that is on when the setting is off."""

    setting: str


@dataclass(frozen=True)
class Converted:
    """A setting whose value is spelled differently. `convert` may give None, for "not set"."""

    setting: str
    convert: Callable[[Any], Any]
    note: str


@dataclass(frozen=True)
class NoEffect:
    """Accepted and logged: results are the same with or without it."""

    why: str
    switch: bool = False


@dataclass(frozen=True)
class Only:
    """Refused, unless its value asks for what tokenmill does anyway."""

    neutral: tuple[Any, ...]
    why: str


@dataclass(frozen=True)
class RankSize:
    """The size of one kind of parallelism, left under `name` for `settle_rank_sizes`."""

    name: str
    meaning: str


Rule = Same | Opposite | Converted | NoEffect | Only | RankSize

_RANK_SIZE = Option(Integer(1), None, help="", group="", unset=(-1,))
_NULL_MATTERS = ("cuda_graph_config", "api_key")  # for other keys it asks for the default


def translate(
    given: Iterable[tuple[Any, Any]],
    own: Mapping[str, Option],
    spellings: Mapping[str, Rule],
    describe_unknown: Callable[[str], str] | None = None,
) -> dict[str, Any]:
    """Checked values under the names of `own` and of `RankSize` rules, from any spelling."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, raw in _flatten(given, spellings):
        rule = Same(key) if key in own else spellings.get(key)
        if rule is None:
            raise SettingsError(
                describe_unknown(key)
                if describe_unknown
                else _describe_unknown(key, own, spellings)
            )
        if raw is None and key not in _NULL_MATTERS:
            continue
        for setting, value in _apply(rule, key, raw, own):
            source = f"{key}={brief(raw)}"
            if values.setdefault(setting, value) != value:
                raise SettingsError(
                    f"{setting} is given twice, as {sources[setting]} and as {source}; keep one"
                )
            sources[setting] = source
    return values


def _sections_of(spellings: Mapping[str, Rule]) -> set[str]:
    """The keys that hold a mapping of further keys."""
    return {key.partition(".")[0] for key in spellings if "." in key}


def _flatten(
    given: Iterable[tuple[Any, Any]], spellings: Mapping[str, Rule], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    sections = _sections_of(spellings)
    for name, value in given:
        key = prefix + str(name).replace("-", "_")  # vLLM's files spell keys like its flags
        if key not in sections or key in spellings:
            yield key, value
        if key in sections and value is not None:
            if not isinstance(value, Mapping):
                raise SettingsError(f"{key} must be a mapping, not {brief(value)}")
            yield from _flatten(value.items(), spellings, f"{key}.")


def _apply(rule: Rule, key: str, raw: Any, own: Mapping[str, Option]) -> Iterator[tuple[str, Any]]:
    match rule:
        case Same(setting):
            yield setting, own[setting].read(key, raw, SettingsError)
        case Opposite(setting):
            yield setting, not own[setting].read(key, raw, SettingsError)
        case Converted(setting, convert, note):
            try:
                value = convert(_from_text(raw))
            except Unfit:
                raise SettingsError(f"{key} must be {note}, not {brief(raw)}") from None
            if value is not None:
                yield setting, own[setting].read(key, value, SettingsError)
        case RankSize(name):
            if (size := _RANK_SIZE.read(key, raw, SettingsError)) is not None:
                yield name, size
        case NoEffect(why):
            logger.warning("%s has no effect here: %s", key, why)
        case Only(neutral, why):
            if _from_text(raw) not in neutral:
                raise SettingsError(f"{key}={brief(raw)} is not supported: {why}")


def _from_text(value: Any) -> Any:
    for kind in (Integer(0), Switch()):
        if isinstance(value, str):
            value = kind.parse(value)
    return value


def _describe_unknown(key: str, own: Mapping[str, Option], spellings: Mapping[str, Rule]) -> str:
    if key == "model":
        return "model is not a setting: give it as the first argument"
    sections = _sections_of(spellings)
    section, dot, name = key.rpartition(".")
    if dot and section in sections:
        inside = [other.partition(".")[2] for other in spellings if other.startswith(section + dot)]
        return unknown_key(f"{section} key", name, inside)
    # A nested key that lost its indentation is better explained than guessed at.
    for other in spellings:
        if other.endswith(f".{key}"):
            return f"unknown setting {key!r}; did you mean {other!r}?"
    return unknown_key("setting", key, {*own, *spellings, *sections})
