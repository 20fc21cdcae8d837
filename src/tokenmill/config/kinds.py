"""The kinds of value an option can take: how each is checked, read from text and described."""

import json
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from ipaddress import IPv6Address
from numbers import Real
from typing import Any


class Unfit(Exception):
    """A value is not of its kind. The caller knows the option's name, and words the message."""


class Kind(ABC):
    metavar = "TEXT"

    @property
    @abstractmethod
    def expected(self) -> str:
        """Completes the sentence "NAME must be ..."."""

    @abstractmethod
    def check(self, value: Any) -> Any:
        """The value in its normal form. Raises `Unfit`."""

    def parse(self, text: str) -> Any:
        """What the text of a flag stands for. Text that stands for nothing is left for `check`."""
        return text


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, Real) and not isinstance(value, bool))


@dataclass(frozen=True)
class Integer(Kind):
    low: int
    high: int | None = None
    metavar = "N"

    @property
    def expected(self) -> str:
        if self.high is None:
            return f"an integer of at least {self.low}"
        return f"an integer from {self.low} to {self.high}"

    def check(self, value: Any) -> int:
        high = 2**63 - 1 if self.high is None else self.high
        if not _is_number(value) or not self.low <= value <= high or value != int(value):
            raise Unfit
        return int(value)

    def parse(self, text: str) -> Any:
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
        return text


class Size(Integer):
    """A count with vLLM's suffixes: 32k is 32,000 and 32K is 32,768. GB and GiB work too."""

    @property
    def expected(self) -> str:
        return f"{super().expected} (8k is 8,000; 8K is 8,192)"

    def parse(self, text: str) -> Any:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgtKMGT])(i?B?)", text.strip())
        if match is None:
            return super().parse(text)
        digits, prefix, unit = match.groups()
        binary = "i" in unit or (prefix.isupper() and not unit)
        power = "kmgt".index(prefix.lower()) + 1
        return int(Decimal(digits) * (1024 if binary else 1000) ** power)


class PowerOfTwo(Integer):
    @property
    def expected(self) -> str:
        return f"a power of two from {self.low} to {self.high}"

    def check(self, value: Any) -> int:
        number = super().check(value)
        if number.bit_count() != 1:
            raise Unfit
        return number


@dataclass(frozen=True)
class Number(Kind):
    low: float
    high: float
    above_low: bool = False
    metavar = "X"

    @property
    def expected(self) -> str:
        if self.above_low:
            return f"a number above {self.low:g} and at most {self.high:g}"
        return f"a number from {self.low:g} to {self.high:g}"

    def check(self, value: Any) -> float:
        # NaN fails every comparison, so it is refused here too.
        if not _is_number(value) or not self.low <= value <= self.high:
            raise Unfit
        if self.above_low and value == self.low:
            raise Unfit
        return float(value)

    def parse(self, text: str) -> Any:
        with suppress(ValueError):
            return float(text)
        return text


class Switch(Kind):
    expected = "true or false"

    def check(self, value: Any) -> bool:
        if not isinstance(value, bool):
            raise Unfit
        return value

    def parse(self, text: str) -> Any:
        return {"true": True, "false": False}.get(text.strip().lower(), text)


@dataclass(frozen=True)
class Text(Kind):
    longest: int = 4096

    @property
    def expected(self) -> str:
        return f"a string of 1 to {self.longest} characters"

    def check(self, value: Any) -> str:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str) or not 0 < len(value) <= self.longest:
            raise Unfit
        return str.__str__(value)  # of no subclass, such as NumPy's, which messages cannot hold


@dataclass(frozen=True)
class Choice(Kind):
    names: tuple[str, ...]
    aliases: Mapping[str, str | None] = field(default_factory=dict)
    metavar = "NAME"

    @property
    def expected(self) -> str:
        return f"{', '.join(self.names[:-1])} or {self.names[-1]}"

    def check(self, value: Any) -> str | None:
        name = str(value).strip().lower().removeprefix("torch.")  # a torch.dtype is welcome
        if name in self.names:
            return name
        if name in self.aliases:
            return self.aliases[name]
        raise Unfit


class Device(Kind):
    expected = "auto, cpu, cuda or cuda:N"
    metavar = "NAME"

    def check(self, value: Any) -> str:
        name = str(value).strip().lower()  # a torch.device is welcome
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?", name):
            raise Unfit
        return name


class Domain(Kind):
    """In the form that is looked up: lower-case ASCII, with no dot at the end."""

    expected = "a host name or address, without a scheme or a port"
    metavar = "HOST"

    def check(self, value: Any) -> str:
        name = Text(255).check(value).strip().lower().removesuffix(".")
        with suppress(ValueError):
            return str(IPv6Address(name.strip("[]")))
        with suppress(UnicodeError):
            name = name.encode("idna").decode()
        if not re.fullmatch(r"(\*\.)?[\w-]+(\.[\w-]+)*", name, re.ASCII):
            raise Unfit
        return name


class Table(Kind):
    expected = "a mapping with string keys"
    metavar = "JSON"

    def check(self, value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise Unfit
        return dict(value)

    def parse(self, text: str) -> Any:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        return text


@dataclass(frozen=True)
class Several(Kind):
    """Up to `limit` items. One item may stand for a list of one."""

    item: Kind
    limit: int
    items_are: str
    metavar = "VALUE"

    @property
    def expected(self) -> str:
        return f"at most {self.limit} {self.items_are}"

    def check(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            value = (value,)
        items = tuple(map(self.item.check, value))
        if len(items) > self.limit:
            raise Unfit
        return items

    def parse(self, text: str) -> Any:
        """One item, or a JSON list of them."""
        with suppress(ValueError, RecursionError):
            if isinstance(items := json.loads(text), list):
                return items
        return self.item.parse(text)


TOKEN_ID = Integer(0, 2**31 - 1)


@dataclass(frozen=True)
class LogitBias(Table):
    limit: int

    @property
    def expected(self) -> str:  # type: ignore[override]
        return f"a mapping from at most {self.limit} token ids to numbers"

    def check(self, value: Any) -> dict[int, float]:
        if not isinstance(value, Mapping) or len(value) > self.limit:
            raise Unfit
        biases = {}
        for key, bias in value.items():
            token = TOKEN_ID.parse(key) if isinstance(key, str) else key  # JSON keys are strings
            clamped = min(max(bias, -100), 100) if _is_number(bias) else math.nan
            biases[TOKEN_ID.check(token)] = Number(-100, 100).check(clamped)
        return biases
