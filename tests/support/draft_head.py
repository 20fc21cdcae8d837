"""An EAGLE-3 head as the paper runs it: from published tensors, one row at a time."""

import torch
import torch.nn.functional as F


def streams_and_logits(model, ids, layers):
    """Of a transformers model: the outputs of `layers` side by side, and its logits."""
    outputs = {}
    hooks = [
        block.register_forward_hook(lambda _, __, out, layer=layer: outputs.update({layer: out[0]}))
        for layer, block in enumerate(model.get_decoder().layers)
    ]
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0]
    for hook in hooks:
        hook.remove()
    return torch.cat([outputs[layer] for layer in layers], dim=1), logits


class NaiveHead:
    def __init__(self, tensors, embeddings, *, head_size, rope_theta, eps):
        self.tensors, self.embeddings = tensors, embeddings.detach()
        self.head_size, self.rope_theta, self.eps = head_size, rope_theta, eps

    def read(self, streams, ids):
        """The features, keys and values of rows t, which pair streams t with token t + 1."""
        features = self.linear("fc", streams[: len(ids) - 1])
        entries = [self.project(g, ids[t + 1], t)[1:] for t, g in enumerate(features)]
        return features, entries

    def step(self, g, token, cache):
        """Appends one row to `cache` -> the next features, and logits."""
        query, *entry = self.project(g, token, len(cache))
        cache.append(entry)
        keys, values = (torch.stack(each, dim=1) for each in zip(*cache, strict=True))
        attended = F.scaled_dot_product_attention(query[:, None], keys, values, enable_gqa=True)
        h = g + self.linear("midlayer.self_attn.o_proj", attended.flatten())
        x = self.norm("midlayer.post_attention_layernorm", h)
        gate, up = (self.linear(f"midlayer.mlp.{name}_proj", x) for name in ("gate", "up"))
        h = h + self.linear("midlayer.mlp.down_proj", F.silu(gate) * up)
        return h, self.linear("lm_head", self.norm("norm", h))

    def project(self, g, token, position):
        embedded = self.norm("midlayer.input_layernorm", self.embeddings[token])
        x = torch.cat([embedded, self.norm("midlayer.hidden_norm", g)])
        query, key, value = (
            self.linear(f"midlayer.self_attn.{name}_proj", x).view(-1, self.head_size)
            for name in "qkv"
        )
        return self.rotate(query, position), self.rotate(key, position), value

    def rotate(self, x, position):
        half = self.head_size // 2
        angles = position * self.rope_theta ** (-torch.arange(half) / half)
        turned = torch.complex(x[:, :half], x[:, half:]) * torch.polar(torch.ones(half), angles)
        return torch.cat([turned.real, turned.imag], dim=1)

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, name, x):
        return x / (x.square().mean() + self.eps).sqrt() * self.tensors[f"{name}.weight"]
