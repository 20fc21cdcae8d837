"""A step that drafts, verifies and accepts. Nothing here waits for the device either.

A decode becomes a *run*: its last token, then its drafts. Each is sampled as it would be alone,
and a draft stands if it is the token sampled before it. So drafts decide no token.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.kernels.transfer import upload
from tokenmill.layers.batch import Batch, Taps
from tokenmill.models.base import CausalLM
from tokenmill.parallel.ranks import ALONE
from tokenmill.runner.capacity import Capacity
from tokenmill.runner.drafting.plan import Drafting
from tokenmill.runner.encoder import EncoderPlan
from tokenmill.runner.graphs import decode_shape
from tokenmill.runner.inputs import NOTHING, Arranged, StepInputs, StepShape
from tokenmill.runner.kv_cache import CacheLayout
from tokenmill.runner.results import PendingResult, Stopwatch
from tokenmill.runner.runner import LOGIT_ROWS, Computed, Runner, Unsampled, doublings
from tokenmill.runner.sampler import NO_DRAFT, without_rejected
from tokenmill.runner.team import Team
from tokenmill.runner.token_masks import TokenMasks
from tokenmill.scheduler.plan import REJECTED, Step, StepPlan


class DraftingRunner(Runner):
    """Decodes alone are one graph, from drafting to accepting.

    In other steps, drafting and the target's pass are a graph each, and hide the other launches.
    """

    def __init__(
        self,
        model: CausalLM,
        layout: CacheLayout,
        capacity: Capacity,
        vocab_size: int,
        team: Team | None,
        sight: EncoderPlan | None,
        drafting: Drafting,
    ) -> None:
        super().__init__(model, layout, capacity, vocab_size, team, sight)
        self._drafter = drafting.drafter(capacity, self.cache)
        self._most_sequences = min(capacity.max_num_seqs, capacity.max_num_batched_tokens)
        planners, largest = self._drafter.planners, decode_shape(self._most_sequences)
        self._last_tokens = StepInputs(planners or self._planners, largest, self._row_state)
        self._whole_steps = [self._graphs.sibling() for _ in range(1 + capacity.max_drafts)]
        self._draftings = {1 + n: self._graphs.sibling() for n in range(capacity.max_drafts)}
        self._stopwatch = Stopwatch(self.device)

    def launch(self, plan: StepPlan) -> PendingResult:
        step = plan.step()._replace(is_whole=True)
        # Those that are admitted without a chunk must still get their rows.
        fits = not plan.admitted and self._whole_shape(step)
        if not (fits and self._sampler.is_plain(step.decode_rows)):
            return super().launch(plan)
        if self.team.announce is not None:
            self.team.announce(step)
        self._stopwatch = Stopwatch(self.device)
        # On a CPU the result would be the graph's own output.
        return PendingResult(self._replay_whole(step).clone(), None, [], self._stopwatch)

    def forward(self, plan: StepPlan) -> Unsampled:
        self._stopwatch = Stopwatch(self.device)
        self._drafter.admit(plan.admitted)
        return super().forward(plan)

    def sample(self, step: Unsampled, masks: TokenMasks | None = None) -> PendingResult:
        computed, host_rows, prompt_logprobs = step
        host_rows, drafts = host_rows.repeat(computed.width), self._drafts_to_match(computed, masks)
        tokens, logprobs = self._sample_in_slices(computed, host_rows, masks, drafts)
        self._settle(computed, tokens)
        return PendingResult(tokens, logprobs, prompt_logprobs, self._stopwatch)

    def join(self, step: Step) -> None:
        if step.is_whole:
            self._replay_whole(step)
        else:
            super().join(step)

    def warm_up(self) -> None:
        """While kernels only compile, their outputs are noise. So none is used as an index."""
        super().warm_up()
        for size in doublings(self._most_sequences):
            self._last_tokens.upload(NOTHING, decode_shape(size))
            last = self._last_tokens.complete(decode_shape(size))
            self._drafter.propose(last, self.capacity.max_drafts)
        for size in doublings(self._largest.tokens):
            rows, zeros = (self._integers(size, value) for value in (-1, 0))
            self._drafter.absorb(TokenPlaces(rows, zeros), zeros, slice(None))
        embedding = self.model.embed_tokens.weight
        logits = self.model.lm_head(embedding.new_zeros(LOGIT_ROWS, embedding.shape[1]))
        self._sampler.warm_up(logits[: self.capacity.max_decodes])
        self._sampler.warm_up(logits[:1].clone())  # with several ranks, copies have another stride

    def count_graphs(self, shapes: Sequence[StepShape]) -> int:
        plain, *drafted = map(len, self._whole_shapes(shapes))
        return len(shapes) + plain + 2 * sum(drafted)

    def capture(self, shapes: Sequence[StepShape]) -> None:
        super().capture(shapes)
        for depth, own in enumerate(self._whole_shapes(shapes)):
            if not own:
                continue
            self._upload_whole(Step([], [], [], [], [], depth), max(own))
            self._whole_steps[depth].capture(own, partial(self._whole_step, depth))
            if depth:
                lasts = [_lasts(shape, depth) for shape in own]
                self._draftings[depth].capture(lasts, partial(self._draft, depth))

    def _apply_model(self, embeddings: Tensor, batch: Batch) -> Tensor:
        batch = replace(batch, taps=Taps(self._drafter.taps))
        hidden = self.model.forward(embeddings, batch)
        self._drafter.observe(batch)
        return hidden

    def _compute(self, step: Step) -> Computed:
        if not step.depth:
            return super()._compute(step)
        self.cache.write_pages(step.page_writes)
        shape, graphs = decode_shape(len(step.decode_rows)), self._draftings[step.depth]
        padded = graphs.pad(shape)
        self._upload_last_tokens(step, padded or shape)
        drafts = graphs.replay(padded)[: shape.tokens] if padded else self._draft(step.depth, shape)
        shown = PendingResult(drafts.flatten(), None, [])  # to grammars, while the target runs
        return super()._compute(step._replace(page_writes=[]))._replace(drafts=drafts, shown=shown)

    def _draft(self, depth: int, shape: StepShape) -> Tensor:
        last = self._last_tokens.complete(shape)
        drafts = self.team.sharers.broadcast(self._drafter.propose(last, depth))
        self._row_state.set_drafts(last.places, drafts)
        return drafts

    def _drafts_to_match(self, computed: Computed, masks: TokenMasks | None) -> Tensor:
        """For each sampled token: the draft that stands if they are equal."""
        wanted = self._integers(len(computed.hidden), NO_DRAFT)
        if computed.drafts is not None:
            wanted.view(-1, computed.width)[: len(computed.drafts), :-1] = computed.drafts
            if masks:
                wanted.index_fill_(0, upload(masks.last_of_runs(), self.device), NO_DRAFT)
        return wanted

    def _settle(self, computed: Computed, tokens: Tensor) -> None:
        """Move the rows on by what stood, and tell the drafter."""
        if len(tokens):
            tokens = self.team.sharers.broadcast(tokens)
        following = usable = tokens.clamp_min(0)
        ends: Tensor | slice = slice(None)
        if computed.width > 1:
            firsts = torch.arange(0, len(tokens), computed.width, device=self.device)
            ends = firsts + (tokens.view(-1, computed.width)[:, 1:] != REJECTED).sum(dim=1)
        last = usable[ends]
        self._row_state.advance(computed.places.at(ends), last)
        if computed.chunks:
            known = np.concatenate([span.following for span in computed.chunks], dtype=np.int32)
            decodes = len(computed.all_places.rows) - len(known)
            following = torch.cat([usable[:decodes], upload(known, self.device)])
            ends = _indices(computed.sampling, self.device)[ends]
            following[ends] = last
        self._drafter.absorb(computed.all_places, following, ends)

    def _whole_shapes(self, shapes: Sequence[StepShape]) -> list[list[StepShape]]:
        """By depth. Peers would have to agree on it, and on every row's settings."""
        sizes = [shape.tokens for shape in shapes if not shape.chunks and self.team.peers is ALONE]
        counts = {min(size, self._most_sequences) for size in sizes}
        most = min(max(sizes, default=0), LOGIT_ROWS)
        return [
            [decode_shape(count * width) for count in counts if count * width <= most]
            for width in range(1, len(self._whole_steps) + 1)
        ]

    def _whole_shape(self, step: Step) -> StepShape | None:
        shape = decode_shape(len(step.decode_rows) * (1 + step.depth))
        return None if step.spans else self._whole_steps[step.depth].pad(shape)

    def _replay_whole(self, step: Step) -> Tensor:
        shape = self._whole_shape(step)
        assert shape is not None
        self.cache.write_pages(step.page_writes)
        self._upload_whole(step, shape)
        tokens = self._whole_steps[step.depth].replay(shape)
        if self.team.balancer is not None:
            self.team.balancer.step()
        return tokens[: len(step.decode_rows) * (1 + step.depth)]

    def _upload_whole(self, step: Step, shape: StepShape) -> None:
        if step.depth:
            self._upload_last_tokens(step, _lasts(shape, step.depth))
        self._inputs.upload(self._inputs.arrange(step), shape)

    def _upload_last_tokens(self, step: Step, shape: StepShape) -> None:
        lengths = [length + step.depth for length in step.decode_lengths]
        last = Arranged(step.decode_rows, lengths, [], [])
        self._last_tokens.upload(last, shape)

    def _whole_step(self, depth: int, shape: StepShape) -> Tensor:
        """Every rank samples, so that all capture the same; rank 0's tokens count."""
        drafts = self._draft(depth, _lasts(shape, depth)) if depth else None
        hidden, places = self._forward(shape), self._inputs.places(shape)
        logits = self.model.lm_head(hidden)
        tokens = self._sampler.sample_padded(logits, places.rows, places.positions)
        if drafts is not None:
            tokens = without_rejected(tokens, drafts)
        self._settle(Computed(hidden, places, [], places, slice(None), [], 1 + depth), tokens)
        return tokens

    def _integers(self, count: int, value: int) -> Tensor:
        return torch.full((count,), value, dtype=torch.int32, device=self.device)


def _lasts(runs: StepShape, depth: int) -> StepShape:
    """For the one token that each of these runs starts from."""
    return decode_shape(runs.tokens // (1 + depth))


def _indices(chosen: Tensor | slice, device: torch.device) -> Tensor:
    return chosen if isinstance(chosen, Tensor) else torch.arange(chosen.stop, device=device)
