"""Sets of modules, as the configs of quantized checkpoints name them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, repeat
from typing import NamedTuple, Self

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# transformers renames modules as it loads and saves, so a config and its tensors can disagree.
_SAME_PREFIXES = (
    ("model.language_model.layers.", "language_model.model.layers.", "model.layers."),
    ("language_model.lm_head", "lm_head"),
    *(
        (f"model.{part}", part)
        for part in ("visual", "vision_tower", "vision_model", "multi_modal_projector")
    ),
)
_SAME_BLOCKS = ("mlp", "block_sparse_moe")
_SAME_PROJECTIONS = (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))
_EXPERT = r"experts\.\d+"


class _Alias(NamedTuple):
    """Another name for a module. It is tried only if some entry holds `sign`."""

    sign: str
    old: re.Pattern[str]
    new: str


def _aliases() -> Iterator[tuple[str, str, str]]:
    for prefixes in _SAME_PREFIXES:
        for old, new in permutations(prefixes, 2):
            sign = "language_model" if "language_model" in new else ""
            yield sign, f"^{re.escape(old)}", new
    for old, new in permutations(_SAME_BLOCKS):
        yield new, rf"\.{old}\.experts\.", f".{new}.experts."
    for spellings in _SAME_PROJECTIONS:
        for old, new in permutations(spellings):
            yield new, rf"({_EXPERT})\.{old}$", rf"\1.{new}"
    # What holds an expert's projection: its stack, the expert, and all the experts.
    yield "input_linear", rf"{_EXPERT}\.(gate_proj|up_proj|w1|w3)$", "input_linear"
    yield "output_linear", rf"{_EXPERT}\.(down_proj|w2)$", "output_linear"
    yield "experts", rf"{_EXPERT}(\.\w+)$", r"experts\1"
    yield "experts", rf"({_EXPERT})\.\w+$", r"\1"
    yield "experts", rf"{_EXPERT}$", "experts"


_ALIASES = [_Alias(sign, re.compile(old), new) for sign, old, new in _aliases()]


@dataclass(frozen=True)
class Modules:
    names: frozenset[str] = frozenset()  # apart from the patterns, as there can be 50,000
    patterns: tuple[re.Pattern[str], ...] = ()  # matched from the start of a name

    @classmethod
    def of(cls, names: Iterable[str] = (), patterns: Iterable[str] = ()) -> Self:
        """An entry that spells out a fused layer covers its parts. May raise `re.error`."""
        return cls(frozenset(_with_parts(names)), tuple(map(re.compile, _with_parts(patterns))))

    def __or__(self, other: Self) -> Self:
        return type(self)(self.names | other.names, self.patterns + other.patterns)

    def __contains__(self, module: str) -> bool:
        return any(map(self.lists, self._spellings(module)))

    def lists(self, name: str) -> bool:
        """By this very name."""
        return name in self.names or any(map(re.Pattern.match, self.patterns, repeat(name)))

    def _spellings(self, module: str) -> set[str]:
        spellings = {module}
        for _, old, new in self._aliases:
            spellings |= {old.sub(new, name) for name in spellings if old.search(name)}
        return spellings

    @cached_property
    def _aliases(self) -> list[_Alias]:
        entries = " ".join([*self.names, *(each.pattern for each in self.patterns)])
        return [alias for alias in _ALIASES if alias.sign in entries]


def _with_parts(entries: Iterable[str]) -> Iterator[str]:
    for entry in entries:
        yield entry
        for fused, parts in _FUSED.items():
            if fused in entry:
                yield from (entry.replace(fused, part) for part in parts)


EVERY_MODULE = Modules.of(patterns=[""])
OUTPUT_LAYER = Modules.of(["lm_head"])
