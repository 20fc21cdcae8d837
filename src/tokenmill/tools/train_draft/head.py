"""The head in plain PyTorch, unrolled so that it learns to draft from its own features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tokenmill.kernels.rope import rotation_by
from tokenmill.layers.rope import plain_frequencies
from tokenmill.tools.train_draft.pack import Pack
from tokenmill.tools.train_draft.shape import HeadShape

_LEAST_SHARE_OF_MEDIAN = 0.25  # of a channel's size, so that a nearly dead one gets no huge gain


class Attention(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.heads = heads = shape.heads
        self.q_proj = _linear(2 * shape.hidden, heads.query * heads.size)
        self.k_proj = _linear(2 * shape.hidden, heads.kv * heads.size)
        self.v_proj = _linear(2 * shape.hidden, heads.kv * heads.size)
        self.o_proj = _linear(heads.query * heads.size, shape.hidden)

    def queries(self, x: Tensor, rotation: Tensor) -> Tensor:
        """-> [rows, kv heads, query heads of each, head size], scaled."""
        queries = _rotated(self.q_proj(x).unflatten(1, (-1, self.heads.size)), rotation)
        return queries.view(len(x), self.heads.kv, -1, self.heads.size).mul(self.heads.size**-0.5)

    def entries(self, x: Tensor, rotation: Tensor) -> Tensor:
        """-> [rows, 2, kv heads, head size]: keys and values."""
        by_head = self.heads.kv, self.heads.size
        keys = _rotated(self.k_proj(x).unflatten(1, by_head), rotation)
        return torch.stack([keys, self.v_proj(x).unflatten(1, by_head)], dim=1)


class MLP(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.gate_proj = _linear(shape.hidden, shape.inner)
        self.up_proj = _linear(shape.hidden, shape.inner)
        self.down_proj = _linear(shape.inner, shape.hidden)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Layer(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.hidden_norm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.mlp = MLP(shape)


class TrainableHead(nn.Module):
    """Its parameters have their published names."""

    stream_gains: Tensor

    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        width = len(shape.tapped_outputs) * shape.hidden
        # Channels differ in size by thousands, which no one learning rate suits.
        self.register_buffer("stream_gains", torch.ones(width))
        self.fc = _linear(width, shape.hidden)
        self.midlayer = Layer(shape)
        self.norm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.lm_head = _linear(shape.hidden, shape.draft_vocab_size)

    @torch.no_grad()
    def start_from(self, sample: Pack, output_weight: Tensor) -> None:
        """With the target's output layer, the head need not learn each token's meaning anew."""
        lesson = sample.lesson
        sizes = lesson.streams[lesson.drafting].float().square().mean(dim=0).sqrt()
        sizes = sizes.view(-1, self.shape.hidden)
        least = _LEAST_SHARE_OF_MEDIAN * sizes.quantile(0.5, dim=1, keepdim=True)
        self.stream_gains.copy_(1 / sizes.maximum(least).clamp_min(1e-6).flatten())
        self.norm.weight.fill_(lesson.states.float().square().mean(dim=0).sqrt().median())
        self.lm_head.weight.copy_(output_weight)

    def published(self) -> dict[str, Tensor]:
        weights = {name: weight.detach() for name, weight in self.named_parameters()}
        return weights | {"fc.weight": weights["fc.weight"] * self.stream_gains}

    def forward(self, pack: Pack, embeddings: Tensor, steps: int) -> Tensor:
        """-> [steps, drafts, hidden], ready for `lm_head`.

        At step j, a draft's slot holds the chain that began j rows before it. So the slot's
        token, position and label are the same in every step, and only the features move along.
        Where j exceeds the slot's depth there is no such chain, and the result means nothing.
        """
        layer, attention, lesson = self.midlayer, self.midlayer.self_attn, pack.lesson
        frequencies = plain_frequencies(self.shape.rope_theta, self.shape.heads.size)
        rotation = rotation_by(pack.positions[:, None] * frequencies.to(embeddings.device))
        embedded = layer.input_layernorm(embeddings[lesson.tokens].float())
        features = self.fc(lesson.streams * self.stream_gains).float()
        x = torch.cat([embedded, layer.hidden_norm(features)], dim=1)
        known = attention.entries(x, rotation)

        x, embedded, features, rotation, positions = (
            each[lesson.drafting] for each in (x, embedded, features, rotation, pack.positions)
        )
        guessed = known.new_empty(len(x), 0, *known.shape[1:])
        outputs = []
        for step in range(steps):
            if step:
                features = features.roll(1, dims=0)
                x = torch.cat([embedded, layer.hidden_norm(features)], dim=1)
                latest = attention.entries(x, rotation)[:, None]
                guessed = torch.cat([guessed.roll(1, dims=0), latest], dim=1)
            queries, last_seen = attention.queries(x, rotation), positions - step
            attended = [
                # Scores are the largest activations, and cheap to compute again.
                checkpoint(
                    _attend,
                    *(queries[drafts], last_seen[drafts], known[rows], guessed[drafts]),
                    use_reentrant=False,
                    preserve_rng_state=False,
                )
                for drafts, rows in pack.blocks
            ]
            features = features + attention.o_proj(torch.cat(attended))
            features = features + layer.mlp(layer.post_attention_layernorm(features))
            outputs.append(self.norm(features))
        return torch.stack(outputs)


def _attend(queries: Tensor, last_seen: Tensor, known: Tensor, guessed: Tensor) -> Tensor:
    """Over the rows made from the target's streams, up to `last_seen`, and the chain's own.

    known [rows, 2, kv heads, head size]; guessed [drafts, steps so far, 2, kv heads, head size].
    """
    (keys, values), (own_keys, own_values) = known.unbind(1), guessed.unbind(2)
    is_unseen = torch.arange(len(known), device=known.device) > last_seen[:, None]
    scores = torch.einsum("dkgx,rkx->kgdr", queries, keys).masked_fill(is_unseen, -torch.inf)
    own_scores = torch.einsum("dkgx,dskx->kgds", queries, own_keys)
    weights = torch.cat([scores, own_scores], dim=3).float().softmax(dim=3).to(values.dtype)
    weights, own_weights = weights.split([len(known), guessed.shape[1]], dim=3)
    attended = torch.einsum("kgdr,rkx->dkgx", weights, values)
    return (attended + torch.einsum("kgds,dskx->dkgx", own_weights, own_values)).flatten(1)


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, dim=2), rotation[:, None].chunk(2, dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).to(x.dtype)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)
