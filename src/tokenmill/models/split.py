"""Whether a model can be split over so many ranks, from its config alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.kernels.fp4 import BLOCK
from tokenmill.kernels.latent.widths import Widths
from tokenmill.layers.attention import Heads
from tokenmill.layers.split import can_share_heads
from tokenmill.models.moe import Mixture, dense_inner
from tokenmill.quant.description import Quantization


@dataclass(frozen=True)
class _Heads:
    title: str
    count: int
    can_repeat: bool = False

    def fault(self, ranks: int) -> str | None:
        if can_share_heads(self.count, ranks, can_repeat=self.can_repeat):
            return None
        return f"its {self.count} {self.title} cannot be shared evenly"


class _Width:
    """The inputs of some layers, of which each rank takes an equal run."""

    def __init__(
        self, title: str, size: int, quantization: Quantization, modules: Sequence[str]
    ) -> None:
        self._title, self._size = title, size
        self._quantization, self._modules = quantization, modules

    def fault(self, ranks: int) -> str | None:
        width, spare = divmod(self._size, ranks)
        if spare:
            return f"{self._title}, {self._size}, cannot be shared evenly"
        if ranks > 1 and (unmet := self._unmet_unit(width)):
            return (
                f"{self._title}, {self._size}, would leave {width} on each rank, "
                f"but {unmet[0]} weights need a multiple of {unmet[1]}"
            )
        return None

    def _unmet_unit(self, width: int) -> tuple[str, int] | None:
        """And the format that has it. Modules are looked up last, as there can be 20,000."""
        quantization = self._quantization
        if quantization.on_load == "nvfp4" and self._size % BLOCK == 0 and width % BLOCK:
            return "nvfp4", BLOCK
        for scheme in dict.fromkeys(scheme for _, scheme in quantization.rules):
            unit = scheme.cutting_unit(self._size, width)
            if width % unit and scheme in map(quantization.scheme_of, self._modules):
                return scheme.format, unit
        return None


def check_split(
    config: PreTrainedConfig,
    attention: Heads | Widths,
    mixture: Mixture | None,
    quantization: Quantization,
    settings: Settings,
) -> None:
    ranks = settings.tensor_parallel_size
    if ranks == 1 or settings.enable_attention_dp:
        return
    others = [*_attention(config, attention, quantization), *_mlps(config, mixture, quantization)]
    experts = [] if settings.keeps_experts_whole else [*_experts(mixture, quantization)]
    sizes = [*others, *experts]
    if (fault := _first_fault(sizes, ranks)) is None:
        return
    counts = range(1, config.num_attention_heads + 1)
    working = ", ".join(str(count) for count in counts if not _first_fault(sizes, count))
    hint = ""
    if not _first_fault(others, ranks):
        hint = f"; or keep {ranks} and set enable_expert_parallel, which leaves each expert whole"
    raise SettingsError(
        f"tensor_parallel_size={ranks} does not suit this model: {fault}. "
        f"Values that work: {working}{hint}"
    )


def _first_fault(sizes: Sequence[_Heads | _Width], ranks: int) -> str | None:
    return next(filter(None, (size.fault(ranks) for size in sizes)), None)


def _attention(
    config: PreTrainedConfig, attention: Heads | Widths, quantization: Quantization
) -> Iterator[_Heads | _Width]:
    if isinstance(attention, Heads):
        yield _Heads("attention heads", attention.query)
        yield _Heads("KV heads", attention.kv, can_repeat=True)
        width = attention.query * attention.size
    else:
        yield _Heads("attention heads", attention.heads)
        width = attention.heads * attention.value
    modules = _modules(range(config.num_hidden_layers), "self_attn.o_proj")
    yield _Width("the width of all its attention heads", width, quantization, modules)


def _mlps(
    config: PreTrainedConfig, mixture: Mixture | None, quantization: Quantization
) -> Iterator[_Width]:
    sparse, block = (mixture.layers, mixture.block) if mixture else ((), "mlp")
    if dense := [layer for layer in range(config.num_hidden_layers) if layer not in sparse]:
        modules = _modules(dense, f"{block}.down_proj")
        yield _Width("its intermediate_size", dense_inner(config, mixture), quantization, modules)
    if mixture and sparse and mixture.shared_inner:
        modules = _modules(sparse, f"{block}.{mixture.shared_block}.down_proj")
        yield _Width("the width of its shared experts", mixture.shared_inner, quantization, modules)


def _experts(mixture: Mixture | None, quantization: Quantization) -> Iterator[_Width]:
    if mixture and mixture.layers:
        names = (f"{mixture.block}.experts.{n}.down_proj" for n in range(mixture.experts))
        modules = _modules(mixture.layers, *names)
        yield _Width("the width of each expert", mixture.inner, quantization, modules)


def _modules(layers: Sequence[int], *names: str) -> list[str]:
    return [f"model.layers.{layer}.{name}" for layer in layers for name in names]
