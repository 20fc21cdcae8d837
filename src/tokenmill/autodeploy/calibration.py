"""Which of our layers each of ModelOpt's quantizers belongs to, and what that makes of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from tokenmill.autodeploy.dense import LinearSite
from tokenmill.autodeploy.mixtures import ExpertsSite, Llama4MixtureSite
from tokenmill.autodeploy.names import OUTPUT, module_names
from tokenmill.autodeploy.quantizers import Kind, States, is_calibrated, kind_of, refusal
from tokenmill.autodeploy.sites import Site
from tokenmill.autodeploy.skeleton import decoder_of, name_of, towers_of
from tokenmill.errors import ModelError

# By the kinds of the weight and of the input, under the names of ModelOpt's checkpoints.
_ALGORITHMS: dict[tuple[Kind | None, Kind | None], str] = {
    ("FP8 per tensor", "FP8 per tensor"): "FP8",
    ("FP8 per row", "FP8 per token"): "FP8_PER_CHANNEL_PER_TOKEN",
    ("NVFP4", "NVFP4"): "NVFP4",
    ("NVFP4", None): "W4A16_NVFP4",
}
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Matrix:
    """A linear layer, or one projection of one expert, and the quantizers that act on it."""

    algorithm: str
    weight_quantizer: str
    input_quantizer: str | None  # if it has a calibrated scale


class Calibration:
    """Making one refuses every quantizer that our layers would not reproduce."""

    def __init__(self, states: States, stock: Any, sites: Mapping[nn.Module, Site]) -> None:
        names = module_names({f"{name}._amax" for name in states}, stock)
        self.states = {names[f"{n}._amax"].removesuffix("._amax"): s for n, s in states.items()}
        self.matrices: dict[str, Matrix] = {}  # by module, as a checkpoint would name it
        self.experts: dict[str, nn.Module] = {}  # the stock modules, of those that are quantized
        self.cached: list[str] = []  # the attention modules that quantize keys and values
        towers = towers_of(stock)
        running = {name: each for name, each in self.states.items() if not name.startswith(towers)}
        self._kinds = {n: kind for n, each in running.items() if (kind := kind_of(n, each))}
        self._unplaced = set(self._kinds)

        output = name_of(stock, stock.get_output_embeddings())
        self._add(OUTPUT, f"{output}.weight_quantizer", f"{output}.input_quantizer")
        for name in _linear_layers(sites):
            self._add(name, f"{name}.weight_quantizer", f"{name}.input_quantizer")
        for name, module in _stacked_experts(sites):
            self._add_experts(name, module)
        self._add_cache(name_of(stock, decoder_of(stock)))
        if self._unplaced:
            raise ModelError(
                f"the quantizer {min(self._unplaced)} is enabled, but only these are supported: "
                "one on the weight and one on the input of a linear layer or of experts, other "
                "than routers, and those on attention's keys and values"
            )

    def as_config(self) -> dict[str, Any]:
        """As ModelOpt would describe a checkpoint of it."""
        layers = {name: {"quant_algo": each.algorithm} for name, each in self.matrices.items()}
        return {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION" if layers else None,
            "quantized_layers": layers,
            "kv_cache_quant_algo": "FP8" if self.cached else None,
        }

    def _add(self, module: str, on_weight: str, on_input: str) -> bool:
        weight, given = kinds = self._kinds.get(on_weight), self._kinds.get(on_input)
        if not any(kinds):
            return False
        if kinds not in _ALGORITHMS:
            what = f"is {weight or 'off'} while {on_input} is {given or 'off'}"
            raise refusal(on_weight, what, can_export=bool(weight))
        is_static = given not in (None, "FP8 per token")
        if is_static:
            self._check_calibrated(on_input)
        self._unplaced -= {on_weight, on_input}
        scaled = on_input if is_static else None
        self.matrices[module] = Matrix(_ALGORITHMS[kinds], on_weight, scaled)
        return True

    def _add_experts(self, name: str, module: Any) -> None:
        """Mixtral's have a quantizer for each expert's weight, and Llama 4's one for the stack."""
        for stack, parts in STACKS.items():
            on_all = f"{name}.{stack}_weight_quantizer"
            if self._kinds.get(on_all) == "FP8 per row":
                raise refusal(on_all, "has axis=0 on a stack of experts", can_export=True)
            for expert in range(len(module.down_proj)):
                on_weight = on_all if on_all in self.states else f"{on_all}s.{expert}"
                on_input = f"{name}.{stack}_input_quantizer"
                for part in parts:
                    if self._add(f"{name}.{expert}.{part}", on_weight, on_input):
                        self.experts[name] = module

    def _add_cache(self, decoder: str) -> None:
        ends = ".k_bmm_quantizer", ".v_bmm_quantizer"
        names = [name for name in self.states if name.startswith(decoder) and name.endswith(ends)]
        if not self._kinds.keys() & names:
            return
        for name in names:
            if (kind := self._kinds.get(name)) != "FP8 per tensor":
                raise ModelError(
                    f"the quantizer {name} is {kind or 'off'}, but a quantized KV cache must be "
                    "FP8 per tensor, for the keys and the values of every layer"
                )
            self._check_calibrated(name)
        self._unplaced.difference_update(names)
        self.cached = sorted({name.rpartition(".")[0] for name in names})

    def _check_calibrated(self, name: str) -> None:
        if not is_calibrated(self.states[name]):
            raise ModelError(
                f"the quantizer {name} is not calibrated: give ModelOpt's quantize a forward_loop "
                "whose data reach it"
            )


def _linear_layers(sites: Mapping[nn.Module, Site]) -> Iterator[str]:
    for module, site in sites.items():
        if isinstance(site, LinearSite):
            yield site.name
        elif isinstance(site, Llama4MixtureSite):
            inside = module.get_submodule("shared_expert").named_children()
            layers = (name for name, each in inside if isinstance(each, nn.Linear))
            yield from (f"{site.name}.shared_expert.{name}" for name in layers)


def _stacked_experts(sites: Mapping[nn.Module, Site]) -> Iterator[tuple[str, nn.Module]]:
    for module, site in sites.items():
        if isinstance(site, ExpertsSite):
            yield site.name, module
        elif isinstance(site, Llama4MixtureSite):
            yield f"{site.name}.experts", module.get_submodule("experts")
