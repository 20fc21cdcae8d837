"""One description of a model's quantization, whoever produced it."""

from dataclasses import dataclass
from itertools import chain
from typing import Literal

from tokenmill.quant.modules import EVERY_MODULE, Modules
from tokenmill.quant.schemes.base import Scheme

Rule = tuple[Modules, Scheme]


@dataclass(frozen=True)
class Quantization:
    rules: tuple[Rule, ...] = ()  # how the checkpoint stores linear layers; the first match counts
    excluded: Modules = Modules()  # noqa: RUF009 (it is frozen)
    on_load: str | None = None  # "fp8" or "nvfp4": what an unquantized checkpoint becomes
    spares_output: bool = True  # from `on_load`: logits that decide a token keep their precision
    kv_cache: Literal["fp8"] | None = None
    stored_kv_scales: bool = False
    activations: bool = True  # False computes on the decoded weights alone

    def scheme_of(self, module: str) -> Scheme | None:
        """How the config says that a linear layer is stored. None: not quantized."""
        return None if module in self.excluded else self.scheme_unless_excluded(module)

    def scheme_unless_excluded(self, module: str) -> Scheme | None:
        """A rule for the module's own name comes before one for its stack, or another spelling."""
        own = (s for modules, s in self.rules if modules != EVERY_MODULE and modules.lists(module))
        other = (scheme for modules, scheme in self.rules if module in modules)
        return next(chain(own, other), None)

    @property
    def stored_formats(self) -> list[str]:
        return sorted({scheme.format for _, scheme in self.rules})
