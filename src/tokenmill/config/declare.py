"""Options are dataclass fields that carry their kind and help. All else derives from those."""

import dataclasses
import difflib
import functools
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from tokenmill.config.kinds import Kind, Table, Unfit
from tokenmill.errors import TokenmillError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Option:
    kind: Kind
    default: Any
    help: str
    group: str
    unset: tuple[Any, ...]  # the values that stand for None

    def check(self, name: str, value: Any, error: type[TokenmillError]) -> Any:
        """The value in its normal form. None asks for the default, unless `unset` lists it."""
        if value is None:
            return None if None in self.unset else self.default
        if isinstance(value, int | str) and value in self.unset:
            return None
        try:
            return self.kind.check(value)
        except Unfit:
            raise error(f"{name} must be {self.kind.expected}, not {brief(value)}") from None

    def read(self, name: str, value: Any, error: type[TokenmillError]) -> Any:
        """Like `check`, for a value that may be spelled as text."""
        return self.check(name, self.kind.parse(value) if isinstance(value, str) else value, error)


def option(
    default: Any,
    kind: Kind,
    help: str,
    *,
    group: str = "",
    unset: tuple[Any, ...] = (),
) -> Any:
    """A dataclass field that is an option."""
    declared = Option(kind, default, help, group, unset)
    hashable = not isinstance(kind, Table)
    return dataclasses.field(default=default, hash=hashable, metadata={"option": declared})


@functools.cache
def options_of(cls: type[Any]) -> Mapping[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(cls)}


def brief(value: Any) -> str:
    """A repr that fits in a message however large the value."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    return shortener.repr(value)


def unknown_key(noun: str, key: Any, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(key).lower(), list(known), n=1)
    return f"unknown {noun} {brief(key)}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


def validated(
    error: type[TokenmillError], describe_unknown: Callable[[str], str]
) -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass of options check and normalise its keywords."""

    def decorate(cls: type[T]) -> type[T]:
        options = options_of(cls)  # type: ignore[arg-type]
        construct = cls.__init__

        @functools.wraps(construct)
        def check_and_construct(self: T, /, **keywords: Any) -> None:
            for name, value in keywords.items():
                if name not in options:
                    raise error(describe_unknown(name))
                keywords[name] = options[name].check(name, value, error)
            construct(self, **keywords)

        cls.__init__ = check_and_construct  # type: ignore[method-assign,assignment]
        return cls

    return decorate
