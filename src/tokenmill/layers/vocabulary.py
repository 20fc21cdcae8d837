"""The two ends of a model: the embedding, and the output layer that may share its weight.

Each rank holds an equal run of the vocabulary's rows, and all of them get the whole result.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmill.checkpoint.cut import ALL, Cut, Rows
from tokenmill.checkpoint.module import find_quantized_tensor
from tokenmill.kernels.fp8 import Activation
from tokenmill.kernels.launch import cdiv
from tokenmill.kernels.linear import pack_weight
from tokenmill.layers.linear import Linear, side_by_side
from tokenmill.layers.split import Outputs
from tokenmill.layers.weights import Weights
from tokenmill.parallel.ranks import Ranks
from tokenmill.quant.formats.plain import PlainWeight

_ROW_UNIT = 16  # of a rank's run: the fast matmuls need aligned outputs


class Embedding(nn.Module):
    def __init__(self, weight: Tensor, ranks: Ranks) -> None:
        super().__init__()
        self.weight, self.ranks = weight, ranks

    def forward(self, token_ids: Tensor) -> Tensor:
        if self.ranks.count == 1:
            return F.embedding(token_ids, self.weight)
        rows = token_ids - self.ranks.index * len(self.weight)
        own = rows.clamp(0, len(self.weight) - 1)
        found = F.embedding(own, self.weight)
        return self.ranks.sum(found.masked_fill_((own != rows)[..., None], 0))


class Head(Linear):
    def __init__(self, layer: Linear, ranks: Ranks, vocab_size: int) -> None:
        super().__init__(layer.weight, layer.bias, layer.remark)
        self.ranks, self.vocab_size = ranks, vocab_size

    def forward(self, x: Activation) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary], whose rows may lie apart."""
        logits = super().forward(x)
        if self.ranks.count == 1:
            return logits
        return side_by_side(self.ranks, logits)[:, : self.vocab_size]


def load_vocabulary(
    weights: Weights, vocab_size: int, hidden_size: int, *, tied: bool
) -> tuple[Embedding, Head]:
    """As in transformers, a tied weight may have either name, and two unequal ones both count."""
    reader, ranks = weights.reader, weights.ranks
    first = f"{weights.body}.embed_tokens.weight"
    output = weights.at_first_of("lm_head", "language_model.lm_head").prefix
    if not tied or find_quantized_tensor(reader, output):
        own = load_embedding(weights.at(weights.body), vocab_size, hidden_size)
        return own, load_head(weights, vocab_size, hidden_size, output)
    cut = Cut(vocab_size, hidden_size, _own_rows(ranks, vocab_size))
    names = [name for name in (first, f"{output}.weight") if reader.has(name, expected=False)]
    stored = [reader.read(name, cut) for name in names or [first]]
    embedding, head = stored[0], stored[-1]
    layer = Linear(PlainWeight(pack_weight(embedding if head.equal(embedding) else head)))
    return Embedding(embedding, ranks), Head(layer, ranks, vocab_size)


def load_embedding(weights: Weights, vocab_size: int, hidden_size: int) -> Embedding:
    cut = Cut(vocab_size, hidden_size, _own_rows(weights.ranks, vocab_size))
    return Embedding(weights.reader.read(weights.name("embed_tokens.weight"), cut), weights.ranks)


def load_head(weights: Weights, vocab_size: int, hidden_size: int, name: str = "lm_head") -> Head:
    rows = Outputs(vocab_size, _own_rows(weights.ranks, vocab_size))
    return Head(Linear.load(weights, hidden_size, {name: rows}), weights.ranks, vocab_size)


def _own_rows(ranks: Ranks, vocab_size: int) -> Rows:
    """Padding repeats the last row, which any number format can do. No result shows it."""
    if ranks.count == 1:
        return ALL
    unit = ranks.count * _ROW_UNIT
    run = ranks.part(cdiv(vocab_size, unit) * unit)
    if run.stop <= vocab_size:
        return run
    return torch.arange(run.start, run.stop).clamp_max(vocab_size - 1)
