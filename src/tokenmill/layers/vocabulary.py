"""The two ends of a model: the embedding, and the output layer that may share its weight."""

import torch.nn.functional as F
from torch import Tensor, nn

from tokenmill.checkpoint.module import find_quantized_tensor
from tokenmill.kernels.linear import pack_weight
from tokenmill.layers.linear import Linear
from tokenmill.layers.weights import Weights
from tokenmill.quant.formats.plain import PlainWeight

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Embedding(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.weight)


def load_vocabulary(
    weights: Weights, vocab_size: int, hidden_size: int, *, tied: bool
) -> tuple[Embedding, Linear]:
    """As in transformers, a tied weight may have either name, and two unequal ones both count."""
    if not tied or find_quantized_tensor(weights.reader, weights.name("lm_head")):
        embedding = weights.read(_EMBEDDING, vocab_size, hidden_size)
        return Embedding(embedding), Linear.load(weights, hidden_size, {"lm_head": vocab_size})
    names = [n for n in (_EMBEDDING, _HEAD) if weights.reader.has(weights.name(n), expected=False)]
    stored = [weights.read(name, vocab_size, hidden_size) for name in names or [_EMBEDDING]]
    embedding, head = stored[0], stored[-1]
    return Embedding(embedding), Linear(
        PlainWeight(pack_weight(embedding if head.equal(embedding) else head))
    )
