"""The two halves of the transformers model: up to its output layer, and from there on."""

from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.autodeploy.sites import Switchboard
from tokenmill.autodeploy.skeleton import name_of
from tokenmill.kernels.fp8 import Activation
from tokenmill.layers.batch import Batch
from tokenmill.layers.vocabulary import Head


class _LookedUp(nn.Embedding):
    def forward(self, rows: Tensor) -> Tensor:
        return rows


class Body(nn.Module):
    """Embeddings [tokens, hidden] and positions [tokens] -> [tokens, hidden]."""

    def __init__(self, decoder: nn.Module, embedding: nn.Module, board: Switchboard) -> None:
        super().__init__()
        # What a subclass does after the lookup, such as Gemma's scaling, it still does.
        own = () if type(embedding) is nn.Embedding else (type(embedding),)
        embedding.__class__ = type(type(embedding).__name__, (*own, _LookedUp), {})
        self.decoder, self.embedding, self._board = decoder, embedding, board

    def forward(self, embeddings: Tensor, positions: Tensor, batch: Batch | None = None) -> Tensor:
        self._board.start_pass(batch)
        hidden: Tensor = self.decoder(
            inputs_embeds=self.embedding(embeddings[None]),
            position_ids=positions[None],
            attention_mask=torch.ones_like(positions[None]),  # or it would look for packing
            use_cache=False,
        )[0]
        return hidden.flatten(0, -2)


class _Decoded:
    """A decoder's output, with nothing but the hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, key: int | str) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


class _Passing(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> _Decoded:
        return _Decoded(inputs_embeds)


class StockHead(Head):
    """The output layer with all that the model does around it, such as scaling or capping."""

    def __init__(self, head: Head, bias: Tensor | None, model: Any, decoder: nn.Module) -> None:
        super().__init__(head, head.ranks, head.vocab_size)
        vars(model.get_output_embeddings())["forward"] = self._multiply
        # In a multimodal model this passes over the wrapper too, which only merges images in.
        inside, base = name_of(model, decoder), model.base_model_prefix
        is_wrapped = inside.startswith(f"{base}.") and model.config.sub_configs
        model.set_submodule(base if is_wrapped else inside, _Passing())
        self._around, self._logit_bias = model.forward, bias

    def forward(self, x: Activation) -> Tensor:
        assert isinstance(x, Tensor)
        logits: Tensor = self._around(inputs_embeds=x[None], use_cache=False).logits
        return logits[0]

    def _multiply(self, x: Tensor) -> Tensor:
        logits = super().forward(x[0].contiguous())[None]
        return logits if self._logit_bias is None else logits + self._logit_bias
