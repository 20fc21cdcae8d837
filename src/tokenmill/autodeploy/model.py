"""A transformers model, rewritten to run on our layers."""

import io
import logging
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.autodeploy.attention import AttentionSite
from tokenmill.autodeploy.graph import TRACED_TOKENS, bind, export_body, waits_for_device
from tokenmill.autodeploy.positions import CountingWatch
from tokenmill.autodeploy.refusals import first_line, running_their_code
from tokenmill.autodeploy.sites import Site
from tokenmill.autodeploy.skeleton import decoder_of, name_of, stays_in_float32, towers_of
from tokenmill.autodeploy.stock import Body, StockHead
from tokenmill.autodeploy.transforms import transform
from tokenmill.autodeploy.wiring import connect, find_sites
from tokenmill.errors import ModelError
from tokenmill.layers.attention import CacheSpec, PagedAttention
from tokenmill.layers.batch import Batch
from tokenmill.layers.vocabulary import load_vocabulary
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM

logger = logging.getLogger(__name__)


class DeployedModel(CausalLM):
    """It uses up `stock`, the skeleton."""

    def __init__(self, stock: Any, weights: Weights, context: int) -> None:
        super().__init__()
        self._last_position = context - 1
        self.layers = nn.ModuleDict()  # by name, for the logs and the costs
        self.matches: dict[str, int] = {}  # by transform; none if the model is not exported
        decoder, embedding = decoder_of(stock), stock.get_input_embeddings()
        prefix, output = name_of(stock, decoder), stock.get_output_embeddings()
        sites = find_sites(decoder, prefix)
        replaced = [*(f"{site.name}." for site in sites.values()), *towers_of(stock)]
        ends = [embedding.weight, output.weight]
        _load_the_rest(stock, weights, tuple(replaced), ends)
        board = connect(decoder, prefix, sites)
        body = Body(decoder, embedding, board)

        rows, hidden = embedding.weight.shape
        if output.weight.shape != (rows, hidden):
            raise ModelError("its embedding and its output layer differ in shape")
        if rows != (ids := stock.config.get_text_config().vocab_size):
            raise ModelError(f"its output layer has {rows:,} rows, but its vocab_size is {ids:,}")
        is_tied = getattr(stock.config, "tie_word_embeddings", False)
        self.embed_tokens, head = load_vocabulary(weights, rows, hidden, tied=is_tied)
        self.lm_head = StockHead(head, output.bias, stock, decoder)

        positions = torch.arange(TRACED_TOKENS, device=weights.reader.device)
        inputs = self.embed_tokens.weight.new_ones(TRACED_TOKENS, hidden), positions
        counting = CountingWatch(TRACED_TOKENS)
        with running_their_code("running it on a flat batch"), counting:
            body(*inputs)
        _check_attention(board.sites)

        def load(site: Site) -> nn.Module:
            return self._keep(site.name, site.load(weights))

        run: Callable[..., Any]
        if graph := _export(body, inputs, board.sites):
            self.matches = transform(graph.graph)
            self.fits_in_graphs = not waits_for_device(graph)
            bind(graph, load)
            run = graph.forward
        elif counting.has_counted:  # the trial's copy may have been exported, and so have passed
            raise ModelError("it numbers its tokens itself, which only an export can mend")
        else:
            self.fits_in_graphs = False
            board.layers = list(map(load, board.sites))
            run = lambda *step: [body(*step)]  # noqa: E731
        self._run = run
        found = Counter(type(site).__name__.removesuffix("Site").lower() for site in board.sites)
        logger.info("AutoDeploy replaced: %s", _listed(found))
        if self.matches:
            logger.info("AutoDeploy's transforms matched: %s", _listed(self.matches))

    @property
    def cache_specs(self) -> list[CacheSpec]:
        layers = (each for each in self.modules() if isinstance(each, PagedAttention))
        return [each.cache_spec for each in sorted(layers, key=lambda each: each.layer)]

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        # Drafts can lie past the end of a table of positions.
        positions = batch.places.positions.clamp_max(self._last_position).long()
        hidden: Tensor = self._run(embeddings, positions, batch)[0]
        return hidden

    def _keep(self, name: str, layer: nn.Module) -> nn.Module:
        kind = name.rpartition(".")[2]
        self.layers[str(len(self.layers))] = nn.ModuleDict({kind: layer})
        return layer


def _load_the_rest(
    stock: Any, weights: Weights, replaced: tuple[str, ...], ends: list[Tensor]
) -> None:
    """Whatever no layer of ours holds stays in its module, whole on every rank."""
    reader, stored = weights.reader, stock.state_dict().keys()
    loaded = {each: each for each in ends}
    for prefix, module in stock.named_modules():
        if f"{prefix}.".startswith(replaced):
            continue
        own = [*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)]
        for name, old in own:
            if old not in loaded:
                is_kept = name in stored and stays_in_float32(stock, name, reader.dtype)
                dtype = torch.float32 if is_kept else old.dtype
                new = torch.empty_like(old, dtype=dtype, device=reader.device)
                if name in stored:
                    reader.read_into(name, new)
                else:
                    new.copy_(old)
                loaded[old] = nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new
            setattr(module, name.rpartition(".")[2], loaded[old])


def _check_attention(sites: list[Site]) -> None:
    heads = {site.heads for site in sites if isinstance(site, AttentionSite)}
    if not heads:
        raise ModelError("it does not attend through transformers' attention interface")
    if len(heads) > 1:
        raise ModelError("its layers differ in their number or size of heads")


def _export(body: nn.Module, inputs: tuple[Tensor, Tensor], sites: list[Site]) -> Any:
    """None if that fails."""
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            return export_body(body, inputs, sites)
    except Exception as error:  # export runs the model's code, which can raise anything
        logger.warning(
            "The model runs unexported, so slowly: without fusions or CUDA graphs. "
            "torch.export failed with %s",
            first_line(error),
        )
        return None


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())
