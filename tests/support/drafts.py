"""Draft heads in each published layout, a plain implementation of one, and scripted drafts."""

import json
import random
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.support.engines import start_engine
from tokenmill.runner import runner
from tokenmill.runner.drafting.drafter import Drafter
from tokenmill.runner.drafting.plan import Drafting
from tokenmill.runner.graphs import StepGraphs

HEADS, KV_HEADS, HEAD_SIZE, INNER, EPS = 4, 2, 16, 96, 1e-5


def pinned(depth=3, **keys):
    """Unless asked, a head is not quantized even on a GPU."""
    method = {"quantization": "none"} if "model" in keys else {"method": "ngram"}
    return {"num_speculative_tokens": depth, "adaptive_depth": False} | method | keys


def head_tensors(vocab_size=256, draft_vocab_size=100, hidden=64, target_hidden=64, taps=3):
    generator = torch.Generator().manual_seed(1)
    shapes = {
        "fc": (hidden, taps * target_hidden),
        "midlayer.self_attn.q_proj": (HEADS * HEAD_SIZE, 2 * hidden),
        "midlayer.self_attn.k_proj": (KV_HEADS * HEAD_SIZE, 2 * hidden),
        "midlayer.self_attn.v_proj": (KV_HEADS * HEAD_SIZE, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, HEADS * HEAD_SIZE),
        "midlayer.mlp.gate_proj": (INNER, hidden),
        "midlayer.mlp.up_proj": (INNER, hidden),
        "midlayer.mlp.down_proj": (hidden, INNER),
        "lm_head": (draft_vocab_size, hidden),
    }
    tensors = {
        f"{name}.weight": torch.randn(shape, generator=generator) * 1.2 * shape[1] ** -0.5
        for name, shape in shapes.items()
    }
    for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        tensors[f"midlayer.{name}.weight"] = 1 + 0.3 * torch.randn(hidden, generator=generator)
    tensors["norm.weight"] = 1 + 0.3 * torch.randn(hidden, generator=generator)
    if draft_vocab_size < vocab_size:
        ids = torch.randperm(vocab_size, generator=generator)[:draft_vocab_size].sort().values
        tensors["d2t"] = ids - torch.arange(draft_vocab_size)
        tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill(0, ids, True)
    return tensors


def layer_config(vocab_size=256, hidden=64, **fields):
    return {
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": hidden,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "num_hidden_layers": 1,
        "max_position_embeddings": 8,  # D3: it is no limit
        "rms_norm_eps": EPS,
        "vocab_size": vocab_size,
    } | fields


def save_head(folder, config, tensors, *, prefix="midlayer.", pickled=False):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    named = {name.replace("midlayer.", prefix): each for name, each in tensors.items()}
    if pickled:
        torch.save(named, folder / "pytorch_model.bin")
    else:
        save_file(named, folder / "model.safetensors")
    return str(folder)


def write_head(folder, vocab_size=256, draft_vocab_size=100, **fields):
    """In SpecForge's layout, for a tiny model of two layers or more."""
    config = layer_config(
        vocab_size,
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=draft_vocab_size,
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 0]},
    )
    return save_head(folder, config | fields, head_tensors(vocab_size, draft_vocab_size))


class PlainHead:
    """EAGLE-3 with no cache: each draft runs all rows again."""

    def __init__(self, tensors, target, taps, *, rope_theta=10_000, flags=(), window=1 << 30):
        self.tensors, self.target, self.taps = tensors, target, taps
        self.rope_theta, self.flags, self.window = rope_theta, flags, window

    @torch.inference_mode()
    def draft(self, tokens, depth):
        """The drafts that follow `tokens`, and the logits behind them."""
        features = self.fuse(self.streams(tokens[:-1]))
        tokens, drafts, logits = tokens[1:], [], []
        for _ in range(depth):
            last = self.layer(features, torch.tensor(tokens + drafts))[-1:]
            normed = self.norm(last, "norm")
            output = self.tensors.get("lm_head.weight", self.target.lm_head.weight)
            logits.append(output @ normed[0])
            best = int(logits[-1].argmax())
            drafts.append(best + int(self.tensors["d2t"][best]) if "d2t" in self.tensors else best)
            features = torch.cat([features, normed if "norm_output" in self.flags else last])
        return drafts, torch.stack(logits)

    def streams(self, tokens):
        """By tap: what enters that layer. The last layer's output enters the final norm."""
        body, last = self.target.model, []
        hook = body.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
        *entering, normed = body(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        hook.remove()
        return [[*entering, *last, normed][tap][0] for tap in self.taps]

    def fuse(self, streams):
        streams = [self.norm(each, f"fc_norm.{tap}") for tap, each in enumerate(streams)]
        joined = self.norm(torch.cat(streams, dim=1), "input_norm")
        return self.linear(joined, "fc") if "fc.weight" in self.tensors else joined

    def layer(self, features, tokens):
        targets = self.target.get_input_embeddings().weight
        embedding = self.tensors.get("embed_tokens.weight", targets)
        normed = self.norm(features, "midlayer.hidden_norm")
        x = torch.cat([self.norm(embedding[tokens], "midlayer.input_layernorm"), normed], dim=1)
        q, k, v = (
            self.linear(x, f"midlayer.self_attn.{name}_proj").view(len(x), -1, HEAD_SIZE)
            for name in "qkv"
        )
        q, k = self.norm(q, "midlayer.self_attn.q_norm"), self.norm(k, "midlayer.self_attn.k_norm")
        q, k, v = (each.transpose(0, 1) for each in (self.rotate(q), self.rotate(k), v))
        seen = torch.ones(len(x), len(x), dtype=torch.bool).tril().triu(1 - self.window)
        attended = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        stream = normed if "norm_before_residual" in self.flags else features
        attended = attended.transpose(0, 1).flatten(1)
        stream = stream + self.linear(attended, "midlayer.self_attn.o_proj")
        x = self.norm(stream, "midlayer.post_attention_layernorm")
        gate, up = (self.linear(x, f"midlayer.mlp.{name}_proj") for name in ("gate", "up"))
        return stream + self.linear(F.silu(gate) * up, "midlayer.mlp.down_proj")

    def rotate(self, x):
        frequencies = self.rope_theta ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        turns = torch.polar(torch.ones(()), (self.positions_of(len(x)) * frequencies)[:, None])
        turned = torch.complex(*x.chunk(2, dim=-1)) * turns
        return torch.cat([turned.real, turned.imag], dim=-1)

    def positions_of(self, rows):
        return torch.arange(rows)[:, None]

    def linear(self, x, name):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, x, name):
        """A norm that the head lacks does nothing."""
        weight = self.tensors.get(f"{name}.weight")
        return x if weight is None else F.rms_norm(x, weight.shape, weight, EPS)


class Script(Drafter):
    """Drafts what it has been told of each prompt's answer. It works under graphs too."""

    def __init__(self):
        self.texts = {}

    def teach(self, prompt, answer, *, wrong=0.0, vocab_size=256):
        """With that share of the tokens wrong."""
        chance = random.Random(len(self.texts))
        others = [(token + chance.randrange(1, vocab_size)) % vocab_size for token in answer]
        guesses = [b if chance.random() < wrong else a for a, b in zip(answer, others, strict=True)]
        self.texts[tuple(prompt)] = [*prompt, *guesses]

    def start(self, capacity, cache):
        shape = capacity.max_num_seqs + 1, capacity.max_model_len + 2 * capacity.lookahead
        self.table = torch.zeros(shape, dtype=torch.int32, device=cache.layers[0].keys.device)
        return self

    def admit(self, sequences):
        for sequence in sequences:
            text = self.texts.get(tuple(sequence.spec.prompt), [])
            self.table[sequence.row, : len(text)] = torch.tensor(text)

    def propose(self, last, depth):
        ahead = torch.arange(1, depth + 1, device=self.table.device)
        return self.table[last.places.rows[:, None], last.places.positions[:, None] + ahead]

    def absorb(self, places, following, ends):
        pass


class GraphsByHand(StepGraphs):
    """Pads as graphs do and runs what they would capture, so that a CPU can test both."""

    def capture(self, shapes, forward):
        self.replay = forward
        for shape in sorted(shapes):
            self._shapes[shape.chunks > 0].append(shape)


@contextmanager
def start_drafting(folder, device="cpu", speculation=None, *, script=None, **settings):
    """Unless it is told to be eager, an engine on a CPU takes the path of graphs too."""
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            patch.setattr(runner, "StepGraphs", GraphsByHand)
        if script is not None:
            patch.setattr(Drafting, "drafter", lambda _, *parts: script.start(*parts))
        started = start_engine(
            folder, device, speculative_config=speculation or pinned(), **settings
        )
    with started as engine:
        if device == "cpu" and not settings.get("enforce_eager"):
            with torch.inference_mode():
                engine._runner.capture(engine._runner.graph_shapes(2048))
        yield engine
