"""A part of a producer's config, whose faults are reported by key."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from tokenmill.config.declare import brief
from tokenmill.errors import ModelError
from tokenmill.quant.formats.int4 import GROUP_UNIT
from tokenmill.quant.modules import Modules

T = TypeVar("T")
# It means the same in every syntax. Thousands of these must not each be tried on every module.
_ONE_EXPERT = re.compile(r"model\.layers\.\d+\.\w+\.experts\.\d+\.(\w+_proj|w\d)")


class Section:
    """A key whose value is null counts as missing."""

    def __init__(self, fields: object, file: str, path: str = "") -> None:
        if not isinstance(fields, Mapping):
            raise ModelError(f"{path} in {file} must be a mapping, not {brief(fields)}")
        self._fields: Mapping[str, Any] = fields
        self._file = file
        self._path = path

    def __contains__(self, key: str) -> bool:
        return self._fields.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def get(self, key: str) -> Any:
        return self._fields.get(key)

    def is_null(self, key: str) -> bool:
        """For the few keys whose null is not the same as leaving them out."""
        return self._fields.get(key, ...) is None

    def first_of(self, *keys: str) -> str:
        """The spelling of a key that this config uses."""
        return next((key for key in keys if key in self), keys[0])

    def section(self, key: str) -> Self:
        return type(self)(self._fields[key] if key in self else {}, self._file, self._name(key))

    def switch(self, key: str, *, default: bool) -> bool:
        value = self._fields[key] if key in self else default
        if not isinstance(value, bool):
            raise self.malformed(key, "true or false")
        return value

    def choice(self, key: str, supported: Collection[T], default: T | None = None) -> T:
        """Text is compared without regard to case."""
        value = self._fields[key] if key in self else default
        for each in supported:
            if type(each) is type(value) and str(each).lower() == str(value).lower():
                return each
        if value is None:
            raise self.malformed(key, _either(supported))
        raise self.unsupported(key, f"only {_either(supported)}")

    def size(self, key: str) -> int:
        if not _is_size(size := self.get(key)):
            raise self.malformed(key, "a positive integer")
        return int(size)

    def block(self, key: str) -> tuple[int, int]:
        block = self.get(key)
        if isinstance(block, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", block):
            block = [int(size) for size in block.split("x")]
        if not isinstance(block, list | tuple) or len(block) != 2 or not all(map(_is_size, block)):
            raise self.malformed(key, "two positive integers")
        return block[0], block[1]

    def int4_group(self, key: str, default: int | None) -> int | None:
        """None for whole rows, which configs write as -1."""
        if key not in self:
            return default
        if self.get(key) == -1:
            return None
        if (group := self.size(key)) % GROUP_UNIT:
            raise self.unsupported(key, f"only multiples of {GROUP_UNIT}, or -1")
        return group

    def names(self, key: str) -> list[str]:
        names = self._fields[key] if key in self else []
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise self.malformed(key, "a list of module names")
        return list(names)

    def modules(
        self,
        key: str,
        to_regex: Callable[[str], str | None],
        entries: Iterable[str] | None = None,
    ) -> Modules:
        """The list under `key`, or `entries` of it. `to_regex` gives None for an exact name."""
        names, patterns = [], Modules()
        for entry in self.names(key) if entries is None else entries:
            if _ONE_EXPERT.fullmatch(entry) or (regex := to_regex(entry)) is None:
                names.append(entry)
                continue
            try:
                patterns |= Modules.of(patterns=[regex])
            except (re.error, OverflowError, RecursionError) as error:
                raise ModelError(
                    f"{self._name(key)} in {self._file} has the entry {brief(entry)}, which is "
                    f"not a valid regular expression: {getattr(error, 'msg', error)}"
                ) from error
        return Modules.of(names) | patterns

    def refuse(self, key: str, why: str) -> None:
        if self.get(key):
            raise self.unsupported(key, why)

    def malformed(self, key: str, expected: str) -> ModelError:
        found = f"not {brief(self.get(key))}" if key in self else "but is missing"
        return ModelError(f"{self._name(key)} in {self._file} must be {expected}, {found}")

    def unsupported(self, key: str, why: str) -> ModelError:
        return ModelError(
            f"{self._name(key)} in {self._file} is {brief(self.get(key))}, "
            f"which is not supported: {why}"
        )

    def _name(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _either(choices: Collection[Any]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last
