"""One step on the device. Nothing here waits for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.config.sampling import MAX_LOGPROBS
from tokenmill.kernels.latent.slices import Expansion
from tokenmill.kernels.logprobs import top_logprobs
from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.layers.batch import Batch
from tokenmill.models.base import CausalLM
from tokenmill.runner.graphs import StepGraphs, decode_shape, graph_shapes, mixed_shape
from tokenmill.runner.inputs import NOTHING, StepInputs, StepShape
from tokenmill.runner.kv_cache import CacheLayout, KVCache
from tokenmill.runner.planning import make_planners
from tokenmill.runner.results import DeviceLogprobs, PendingResult
from tokenmill.runner.sampler import Sampler, TokenMasks
from tokenmill.runner.transfer import upload
from tokenmill.scheduler.plan import Chunk, StepPlan

LOGIT_ROWS = 512  # logits are made this many rows at a time, which bounds their memory


@dataclass(frozen=True)
class Capacity:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    num_pages: int


class Unsampled(NamedTuple):
    """A step whose forward pass has been launched. It holds until the next one is."""

    hidden: Tensor  # [n, hidden], for the n sequences that sample
    places: TokenPlaces
    host_rows: np.ndarray
    prompt_logprobs: list[tuple[int, int, DeviceLogprobs]]


class Runner:
    def __init__(
        self, model: CausalLM, layout: CacheLayout, capacity: Capacity, vocab_size: int
    ) -> None:
        self.model = model
        self.capacity = capacity
        self.device, dtype = model.embed_tokens.weight.device, model.embed_tokens.weight.dtype
        rows, planners = capacity.max_num_seqs, make_planners(layout.widest, dtype, self.device)
        self._expansions = planners.expansions
        self.cache = KVCache(layout, capacity.num_pages, rows, capacity.max_model_len, self.device)
        self._largest = mixed_shape(capacity.max_num_batched_tokens, rows)
        self._inputs = StepInputs(planners, self._largest, rows, self.device)
        self._sampler = Sampler(max_rows=rows, vocab_size=vocab_size, device=self.device)
        self._graphs = StepGraphs()

    def launch(self, plan: StepPlan) -> PendingResult:
        return self.sample(self.forward(plan))

    def forward(self, plan: StepPlan) -> Unsampled:
        """Half of `launch`. The scheduler may commit an earlier plan before the other half."""
        self._sampler.admit(plan.admitted)
        self.cache.write_pages(plan.page_writes)
        step = self._inputs.arrange(plan)
        exact = step.shape
        padded = None if step.expanded else self._graphs.pad(exact)
        expansion = self._inputs.upload(step, padded or exact)
        hidden = self._graphs.replay(padded) if padded else self._forward(exact, expansion)
        places = self._inputs.places(padded or exact)

        prompt_logprobs, last_tokens = [], {}
        stop = len(plan.decodes)
        for chunk in step.chunks:
            start, stop = stop, stop + chunk.stop - chunk.start
            if scores := self._score_prompt(chunk, hidden[start:stop]):
                prompt_logprobs.append((chunk.sequence.spec.id, chunk.start + 1, scores))
            last_tokens[chunk.sequence.row] = stop - 1
        chunk_rows = [chunk.sequence.row for chunk in plan.chunks if chunk.samples]
        sampling: slice | Tensor = slice(len(plan.decodes))
        if chunk_rows:
            indices = np.r_[: len(plan.decodes), [last_tokens[row] for row in chunk_rows]]
            sampling = upload(indices, self.device)
        host_rows = plan.decode_rows + chunk_rows
        places = TokenPlaces(places.rows[sampling], places.positions[sampling])
        return Unsampled(hidden[sampling], places, np.array(host_rows), prompt_logprobs)

    def sample(self, step: Unsampled, masks: TokenMasks | None = None) -> PendingResult:
        hidden, places, host_rows, prompt_logprobs = step
        if not len(host_rows):
            return PendingResult(places.rows, None, prompt_logprobs)
        count = self._sampler.num_logprobs(host_rows)
        tokens, logprobs = [], []
        for part in _slices(len(host_rows)):
            logits = self.model.lm_head(hidden[part])
            rows = places.rows[part], places.positions[part], host_rows[part]
            tokens.append(self._sampler.sample(logits, *rows, masks and masks.within(part)))
            if count is not None:
                logprobs.append(top_logprobs(logits, tokens[-1].clamp_min(0), count))
        sampled = torch.cat(tokens) if len(tokens) > 1 else tokens[0]
        # A sequence that got -1 ends, but its next step may be launched before the host knows.
        self._inputs.advance(places, sampled.clamp_min(0))
        return PendingResult(sampled, _join(logprobs), prompt_logprobs)

    def warm_up(self) -> None:
        """Run steps of padding that launch every kernel and take the most memory a step can."""
        for size in _doublings(min(self.capacity.max_num_seqs, self._largest.tokens)):
            self._run_padding(decode_shape(size))
        if self._expansions is not None:
            self._run_padding(self._largest, self._expansions.padding())
        for size in _doublings(self._largest.tokens):
            hidden = self._run_padding(mixed_shape(size, self.capacity.max_num_seqs))
            logits = self.model.lm_head(hidden[:LOGIT_ROWS].normal_())
            self._sampler.warm_up(logits[: self.capacity.max_num_seqs])
            top_logprobs(logits, logits.new_zeros(len(logits), dtype=torch.int32), MAX_LOGPROBS)

    def graph_shapes(self, max_tokens: int) -> list[StepShape]:
        """Up to that size, the graphs that some step can use."""
        rows, tokens = self.capacity.max_num_seqs, min(max_tokens, self._largest.tokens)
        if self._expansions is not None:
            tokens = int(min(tokens, self._expansions.most_absorbed_tokens(rows)))
        return graph_shapes(tokens, rows)

    def capture(self, shapes: Sequence[StepShape]) -> None:
        if shapes:
            self._inputs.upload(NOTHING, max(shapes))
            self._graphs.capture(shapes, self._forward)

    def _run_padding(self, shape: StepShape, expansion: Expansion | None = None) -> Tensor:
        self._inputs.upload(NOTHING, shape)
        return self._forward(shape, expansion)

    def _forward(self, shape: StepShape, expansion: Expansion | None = None) -> Tensor:
        token_ids, places, work = self._inputs.complete(shape)
        batch = Batch(places, work, self.cache.layers, expansion)
        return self.model.forward(self.model.embed_tokens(token_ids), batch)

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> DeviceLogprobs | None:
        spec = chunk.sequence.spec
        if (count := spec.params.prompt_logprobs) is None:
            return None
        following = np.array(spec.prompt[chunk.start + 1 : chunk.stop + 1], dtype=np.int32)
        return _join(
            [
                top_logprobs(
                    self.model.lm_head(hidden[part]), upload(following[part], self.device), count
                )
                for part in _slices(len(following))
            ]
        )


def _slices(rows: int) -> list[slice]:
    return [slice(start, min(start + LOGIT_ROWS, rows)) for start in range(0, rows, LOGIT_ROWS)]


def _join(parts: Sequence[DeviceLogprobs]) -> DeviceLogprobs | None:
    return tuple(torch.cat(column) for column in zip(*parts, strict=True)) or None


def _doublings(largest: int) -> list[int]:
    """`largest` and the powers of two below it, descending. Kernels change only at those."""
    return [largest, *(1 << power for power in reversed(range((largest - 1).bit_length())))]
