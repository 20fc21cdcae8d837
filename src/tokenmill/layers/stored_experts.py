"""Where a checkpoint keeps the router and the experts of a sparse block."""

from torch import Tensor

from tokenmill.layers.experts import StoredExpert
from tokenmill.layers.weights import Weights
from tokenmill.quant.loading import StoredLinear


def read_router(block: Weights, experts: int, hidden: int) -> Tensor:
    parts = {block.name("gate"): experts}
    return StoredLinear(block.reader, block.quantization, parts, hidden).decode()


def find_experts(block: Weights, experts: int, hidden: int, inner: int) -> list[StoredExpert]:
    def linear(expert: int, parts: tuple[str, ...], outputs: int, inputs: int) -> StoredLinear:
        named = {block.name(f"experts.{expert}.{part}"): outputs for part in parts}
        return StoredLinear(block.reader, block.quantization, named, inputs)

    return [
        StoredExpert(
            linear(expert, ("gate_proj", "up_proj"), inner, hidden),
            linear(expert, ("down_proj",), hidden, inner),
        )
        for expert in range(experts)
    ]
