"""One step on the device. Nothing here waits for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.config.sampling import MAX_LOGPROBS
from tokenmill.kernels.latent.slices import Expansion
from tokenmill.kernels.logprobs import top_logprobs
from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.kernels.transfer import upload
from tokenmill.layers.batch import Batch
from tokenmill.models.base import CausalLM
from tokenmill.parallel.ranks import ALONE
from tokenmill.runner.capacity import Capacity
from tokenmill.runner.encoder import Encoder, EncoderPlan
from tokenmill.runner.graphs import StepGraphs, decode_shape, graph_shapes, mixed_shape
from tokenmill.runner.inputs import NOTHING, PADDING_ROW, Arranged, StepInputs, StepShape
from tokenmill.runner.kv_cache import CacheLayout, KVCache
from tokenmill.runner.planning import make_planners
from tokenmill.runner.results import DeviceLogprobs, PendingResult, join_logprobs
from tokenmill.runner.row_state import RowState
from tokenmill.runner.sampler import Sampler
from tokenmill.runner.team import Team
from tokenmill.runner.token_masks import TokenMasks
from tokenmill.scheduler.plan import Chunk, Span, Step, StepPlan

LOGIT_ROWS = 512  # logits are made this many rows at a time, which bounds their memory


class Computed(NamedTuple):
    """A step whose forward pass has been launched, on any rank. It holds until the next one is."""

    hidden: Tensor  # [n * width, hidden], for the n sequences that sample
    places: TokenPlaces
    scored: list[tuple[Span, Tensor]]  # with the hidden states of the positions to score
    all_places: TokenPlaces
    sampling: Tensor | slice  # picks `places` out of those
    chunks: list[Span]  # in the order of their tokens
    width: int  # a decode and its drafts
    drafts: Tensor | None = None  # [decodes, width - 1]
    shown: PendingResult | None = None  # their copy on the host


class Unsampled(NamedTuple):
    """The same on rank 0."""

    computed: Computed
    host_rows: np.ndarray  # [n]
    prompt_logprobs: list[tuple[int, int, DeviceLogprobs]]

    def read_drafts(self) -> list[list[int]] | None:
        """Of each decode. This waits for them, but not for the forward pass."""
        if self.computed.shown is None:
            return None
        tokens, depth = self.computed.shown.wait().tokens, self.computed.width - 1
        return [tokens[start : start + depth] for start in range(0, len(tokens), depth)]


class Runner:
    def __init__(
        self,
        model: CausalLM,
        layout: CacheLayout,
        capacity: Capacity,
        vocab_size: int,
        team: Team | None = None,
        sight: EncoderPlan | None = None,
    ) -> None:
        self.model = model
        self.team = team or Team()
        self.capacity = capacity
        self.device, dtype = model.embed_tokens.weight.device, model.embed_tokens.weight.dtype
        rows, length = capacity.max_num_seqs, capacity.max_model_len + capacity.lookahead
        self._planners = make_planners(layout.widest, dtype, self.device)
        self._expansions = self._planners.expansions
        self.cache = KVCache(layout, capacity.num_pages, rows, length, self.device)
        self._largest = mixed_shape(capacity.max_num_batched_tokens, capacity.max_decodes)
        self.encoder = Encoder(model, sight) if sight else None
        recipe = sight.recipe if sight else None
        self._row_state = RowState(rows, capacity.max_drafts, self.device)
        self._inputs = StepInputs(self._planners, self._largest, self._row_state, recipe)
        self._sampler = Sampler(max_rows=rows, vocab_size=vocab_size, device=self.device)
        self._graphs = StepGraphs()

    def launch(self, plan: StepPlan) -> PendingResult:
        return self.sample(self.forward(plan))

    def forward(self, plan: StepPlan) -> Unsampled:
        """Half of `launch`. The scheduler may commit an earlier plan before the other half."""
        step = plan.step()
        if self.team.announce is not None:
            self.team.announce(step)
        self._sampler.admit(plan.admitted)
        computed = self._compute(step)
        chunks = {chunk.sequence.row: chunk for chunk in plan.chunks}
        scores = [self._score_prompt(chunks[span.row], states) for span, states in computed.scored]
        host_rows = step.decode_rows + [span.row for span in step.spans if span.samples]
        return Unsampled(computed, np.array(host_rows), scores)

    def sample(self, step: Unsampled, masks: TokenMasks | None = None) -> PendingResult:
        computed, host_rows, prompt_logprobs = step
        tokens, logprobs = self._sample_in_slices(computed, host_rows, masks)
        self._settle(computed, tokens)
        return PendingResult(tokens, logprobs, prompt_logprobs)

    def join(self, step: Step) -> None:
        """This rank's share of what rank 0 does in `launch`."""
        computed = self._compute(step)
        for _, states in computed.scored:
            self._share_logits(states)
        self._share_logits(computed.hidden, computed.width)
        self._settle(computed, torch.empty_like(computed.places.rows))

    def stand_by(self) -> None:
        """With no step of its own, lend this rank's experts to those that have one."""
        shape, expands = self._agree(NOTHING)
        if shape.tokens:
            self._run(NOTHING, shape, expands)

    def warm_up(self) -> None:
        """Run steps of padding that launch every kernel and take the most memory a step can."""
        if self.encoder is not None:
            self.encoder.warm_up(doublings(self.encoder.plan.most_tokens))
        for size in doublings(min(self.capacity.max_decodes, self._largest.tokens)):
            self._run_padding(decode_shape(size))
        if self._expansions is not None:
            self._run_padding(self._largest, self._expansions.padding())
        for size in doublings(self._largest.tokens):
            hidden = self._run_padding(mixed_shape(size, self.capacity.max_decodes))
            logits = self.model.lm_head(hidden[:LOGIT_ROWS].normal_())
            self._sampler.warm_up(logits[: self.capacity.max_decodes])
            top_logprobs(logits, logits.new_zeros(len(logits), dtype=torch.int32), MAX_LOGPROBS)
        padding = torch.full((1,), PADDING_ROW, dtype=torch.int32, device=self.device)
        self._row_state.advance(TokenPlaces(padding, padding), padding)

    def graph_shapes(self, max_tokens: int) -> list[StepShape]:
        """Up to that size, the graphs that some step can use."""
        rows, tokens = self.capacity.max_decodes, min(max_tokens, self._largest.tokens)
        if self._expansions is not None:
            tokens = int(min(tokens, self._expansions.most_absorbed_tokens(rows)))
        return graph_shapes(tokens, rows)

    def count_graphs(self, shapes: Sequence[StepShape]) -> int:
        """That `capture` makes for these."""
        return len(shapes)

    def capture(self, shapes: Sequence[StepShape]) -> None:
        if shapes:
            self._inputs.upload(NOTHING, max(shapes))
            self._graphs.capture(shapes, self._forward)

    def _compute(self, step: Step) -> Computed:
        if step.encodings:
            assert self.encoder is not None
            self.encoder.encode(step.encodings)
        self.cache.write_pages(step.page_writes)
        arranged = self._inputs.arrange(step)
        hidden, places = self._run(arranged, *self._agree(arranged))

        scored, last_tokens = [], {}
        decodes = stop = len(arranged.decode_rows)
        for span in arranged.chunks:
            start, stop = stop, stop + len(span.token_ids)
            if span.scored:
                scored.append((span, hidden[start : start + span.scored]))
            last_tokens[span.row] = stop - 1
        sampling: slice | Tensor = slice(decodes)
        if chunk_ends := [last_tokens[span.row] for span in step.spans if span.samples]:
            sampling = upload(np.r_[:decodes, np.repeat(chunk_ends, arranged.width)], self.device)
        rest = places.at(slice(stop)), sampling, arranged.chunks, arranged.width
        return Computed(hidden[sampling], places.at(sampling), scored, *rest)

    def _run(self, step: Arranged, shape: StepShape, expands: bool) -> tuple[Tensor, TokenPlaces]:
        padded = None if expands else self._graphs.pad(shape)
        expansion = self._inputs.upload(step, padded or shape)
        hidden = self._graphs.replay(padded) if padded else self._forward(shape, expansion)
        if self.team.balancer is not None:
            self.team.balancer.step()
        return hidden, self._inputs.places(padded or shape)

    def _agree(self, step: Arranged) -> tuple[StepShape, bool]:
        """The shape that holds each peer's step, and whether any of them rules out a graph."""
        own = step.shape
        if self.team.peers is ALONE:
            return own, bool(step.expanded)
        asked = self.team.peers.compare(own.tokens, len(step.chunks), len(step.expanded))
        tokens, chunks, expanded = asked.max(axis=0).tolist()
        shape = mixed_shape(tokens, self.capacity.max_decodes) if chunks else decode_shape(tokens)
        return shape, expanded > 0

    def _sample_in_slices(
        self,
        computed: Computed,
        host_rows: np.ndarray,
        masks: TokenMasks | None,
        drafts: Tensor | None = None,
    ) -> tuple[Tensor, DeviceLogprobs | None]:
        """`host_rows` and any `drafts` to match have an entry for each row of logits."""
        hidden, places, width = computed.hidden, computed.places, computed.width
        if not len(host_rows):
            return places.rows, None
        count = self._sampler.num_logprobs(host_rows)
        tokens, logprobs = [], []
        for part in slices(len(host_rows), width):
            logits = self.model.lm_head(hidden[part])
            rows = places.rows[part], places.positions[part], host_rows[part]
            own_masks = masks and masks.within(part)
            if drafts is None:
                tokens.append(self._sampler.sample(logits, *rows, own_masks))
            else:
                own_drafts = drafts[part].view(-1, width)[:, :-1]
                tokens.append(self._sampler.sample_runs(logits, *rows, own_drafts, own_masks))
            if count is not None:
                logprobs.append(top_logprobs(logits, tokens[-1].clamp_min(0), count))
        return torch.cat(tokens) if len(tokens) > 1 else tokens[0], join_logprobs(logprobs)

    def _share_logits(self, hidden: Tensor, width: int = 1) -> None:
        for part in slices(len(hidden), width):
            self.model.lm_head(hidden[part])

    def _settle(self, computed: Computed, tokens: Tensor) -> None:
        """Move the rows on. Only rank 0's tokens count."""
        if len(tokens):
            self._row_state.advance(computed.places, self.team.sharers.broadcast(tokens))

    def _run_padding(self, shape: StepShape, expansion: Expansion | None = None) -> Tensor:
        self._inputs.upload(NOTHING, shape)
        return self._forward(shape, expansion)

    def _forward(self, shape: StepShape, expansion: Expansion | None = None) -> Tensor:
        inputs = self._inputs.complete(shape)
        embeddings = self.model.embed_tokens(inputs.token_ids)
        if self.encoder is not None and (shape.chunks or expansion):
            embeddings = self.encoder.overlay(embeddings, inputs.slots)
        batch = Batch(inputs.places, inputs.work, self.cache.layers, expansion, inputs.shifts)
        return self._apply_model(embeddings, batch)

    def _apply_model(self, embeddings: Tensor, batch: Batch) -> Tensor:
        return self.model.forward(embeddings, batch)

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> tuple[int, int, DeviceLogprobs]:
        spec, first = chunk.sequence.spec, chunk.start + 1
        following = np.array(spec.prompt[first : first + len(hidden)], dtype=np.int32)
        scores = [
            top_logprobs(
                self.model.lm_head(hidden[part]),
                upload(following[part], self.device),
                spec.params.prompt_logprobs or 0,
            )
            for part in slices(len(hidden))
        ]
        return spec.id, first, join_logprobs(scores)


def slices(rows: int, width: int = 1) -> list[slice]:
    """Of logits. None cuts through a run of that width."""
    size = max(LOGIT_ROWS // width, 1) * width
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def doublings(largest: int) -> list[int]:
    """`largest` and the powers of two below it, descending. Kernels change only at those."""
    return [largest, *(1 << power for power in reversed(range((largest - 1).bit_length())))]
