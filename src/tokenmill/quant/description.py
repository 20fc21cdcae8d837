"""One description of a model's quantization, whoever produced it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal


@dataclass(frozen=True)
class Quantization:
    stored: Literal["fp8"] | None = None  # the checkpoint's linear layers
    on_load: Literal["fp8"] | None = None  # what its unquantized linear layers become
    kv_cache: Literal["fp8"] | None = None
    stored_kv_scales: bool = False
    activations: bool = True  # False computes on the decoded weights alone
    excluded: tuple[str, ...] = ()  # shell-style patterns of module names

    def covers(self, module: str) -> bool:
        # Logits decide the token, so the output layer keeps its precision.
        patterns = ("lm_head", *self.excluded)
        return not any(fnmatchcase(module, pattern) for pattern in patterns)

    @property
    def uses_fp8(self) -> bool:
        return "fp8" in (self.stored, self.on_load, self.kv_cache)
