"""One description of a model's quantization, whoever produced it."""

from dataclasses import dataclass
from typing import Literal

from tokenmill.quant.modules import Modules
from tokenmill.quant.schemes.base import Scheme

Rule = tuple[Modules, Scheme]


@dataclass(frozen=True)
class Quantization:
    rules: tuple[Rule, ...] = ()  # how the checkpoint stores linear layers; the first match counts
    excluded: Modules = Modules()  # noqa: RUF009 (it is frozen)
    on_load: str | None = None  # "fp8" or "nvfp4": what an unquantized checkpoint becomes
    kv_cache: Literal["fp8"] | None = None
    stored_kv_scales: bool = False
    activations: bool = True  # False computes on the decoded weights alone

    def scheme_of(self, module: str) -> Scheme | None:
        """How the config says that a linear layer is stored. None: not quantized."""
        return None if module in self.excluded else self.scheme_unless_excluded(module)

    def scheme_unless_excluded(self, module: str) -> Scheme | None:
        return next((scheme for modules, scheme in self.rules if module in modules), None)

    @property
    def stored_formats(self) -> list[str]:
        return sorted({scheme.format for _, scheme in self.rules})
