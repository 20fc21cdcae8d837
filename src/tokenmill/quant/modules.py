"""Sets of modules, as the configs of quantized checkpoints name them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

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
        return any(
            name in self.names or any(pattern.match(name) for pattern in self.patterns)
            for name in _spellings(module)
        )


def _with_parts(entries: Iterable[str]) -> Iterator[str]:
    for entry in entries:
        yield entry
        for fused, parts in _FUSED.items():
            if fused in entry:
                yield from (entry.replace(fused, part) for part in parts)


def _spellings(module: str) -> set[str]:
    spellings = {module}
    for prefixes in _SAME_PREFIXES:
        if own := next(filter(module.startswith, prefixes), None):
            spellings |= {prefix + module.removeprefix(own) for prefix in prefixes}
    return spellings


EVERY_MODULE = Modules.of(patterns=[""])
OUTPUT_LAYER = Modules.of(["lm_head"])
