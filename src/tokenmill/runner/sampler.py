"""Each running sequence's sampling settings, kept on the device so that steps upload nothing."""

import numpy as np
import torch
from torch import Tensor

from tokenmill.config.sampling import (
    MAX_EOS_IDS,
    MAX_LOGIT_BIAS,
    MAX_STOP_TOKEN_IDS,
    SamplingParams,
)
from tokenmill.kernels.launch import cdiv
from tokenmill.kernels.masking import mask_logits
from tokenmill.kernels.penalties import (
    MAX_COUNT,
    ONLY_IN_PROMPT,
    Penalties,
    TokenEdits,
    adjust_logits,
    count_tokens,
)
from tokenmill.kernels.sampling import SamplingState, sample_tokens
from tokenmill.kernels.transfer import upload
from tokenmill.runner.token_masks import TokenMasks
from tokenmill.scheduler.plan import REJECTED
from tokenmill.scheduler.sequence import Sequence

MAX_EDITS = MAX_LOGIT_BIAS + MAX_STOP_TOKEN_IDS + MAX_EOS_IDS
MIN_TEMPERATURE = 1e-5  # anything colder is greedy
MIN_TOP_P = 1e-30  # keeps a tiny top_p from rounding to zero in float32
NO_LOGPROBS = -1
NO_DRAFT = -3  # equals nothing that is sampled


class Sampler:
    """Turns logits into tokens without ever waiting for the device.

    `vocab_size` counts the ids that may be sampled; the logits may be wider.
    """

    def __init__(self, *, max_rows: int, vocab_size: int, device: torch.device | str) -> None:
        self._vocab_size = vocab_size
        self._device = torch.device(device)
        self._spare_row = max_rows  # for warm_up, which must not disturb a sequence
        rows = max_rows + 1

        # One table for each type, so that admission is two uploads however many settings there are.
        self._floats = torch.zeros(6, rows, dtype=torch.float32, device=device)
        self._integers = torch.zeros(6, rows, dtype=torch.int64, device=device)
        temperature, top_p, min_p, repetition, presence, frequency = self._floats
        top_k, seed, penalized, num_edits, num_stops, first_stop_position = self._integers
        self._state = SamplingState(temperature, top_p, min_p, top_k, seed)

        # Left uninitialised: on a CPU, rows that never use these features then take no memory.
        aligned_width = cdiv(vocab_size, 16) * 16
        counts = torch.empty(rows, aligned_width, dtype=torch.int16, device=device)
        ids = torch.empty(rows, MAX_EDITS, dtype=torch.int32, device=device)
        biases = torch.empty(rows, MAX_EDITS, dtype=torch.float32, device=device)
        self._penalties = Penalties(counts, penalized, repetition, presence, frequency)
        self._edits = TokenEdits(ids, biases, num_edits, num_stops, first_stop_position)

        # What the host needs to know to skip kernels.
        self._is_penalized = np.zeros(rows, dtype=bool)
        self._is_adjusted = np.zeros(rows, dtype=bool)
        self._num_logprobs = np.full(rows, NO_LOGPROBS)

    def admit(self, sequences: list[Sequence]) -> None:
        """Write the rows of sequences that are new, or back from a preemption."""
        if not sequences:
            return
        rows, floats, integers, logprobs = [], [], [], []
        penalized: list[Sequence] = []
        edits: dict[int, dict[int, float]] = {}
        for sequence in sequences:
            spec, params = sequence.spec, sequence.spec.params
            has_penalty = _has_penalty(params)
            if has_penalty:
                penalized.append(sequence)
            num_edits = num_stops = 0
            if params.min_tokens or params.logit_bias:
                edits[sequence.row], num_stops = self._list_edits(sequence)
                num_edits = len(edits[sequence.row])
            top_k = params.top_k if params.top_k and params.top_k < self._vocab_size else 0
            first_stop_position = len(spec.prompt) - 1 + min(params.min_tokens, spec.max_tokens)
            rows.append(sequence.row)
            floats.append(_float_settings(params))
            integers.append(
                (top_k, spec.seed, has_penalty, num_edits, num_stops, first_stop_position)
            )
            logprobs.append(NO_LOGPROBS if params.logprobs is None else params.logprobs)

        host_rows = np.array(rows)
        index = self._upload(host_rows)
        self._floats.index_copy_(1, index, self._upload(np.array(floats, np.float32).T))
        self._integers.index_copy_(1, index, self._upload(np.array(integers, np.int64).T))
        self._num_logprobs[host_rows] = logprobs
        self._is_penalized[host_rows] = self._is_adjusted[host_rows] = False
        if penalized:
            self._rebuild_counts(penalized)
        if edits:
            self._write_edits(edits)

    def sample(
        self,
        logits: Tensor,
        rows: Tensor,
        positions: Tensor,
        host_rows: np.ndarray,
        masks: TokenMasks | None = None,
    ) -> Tensor:
        """[n, width] -> int32 [n], and count the tokens for the penalties.

        `rows` and `positions` are contiguous int32 [n]: each sequence's row, and the position of
        the token that produced its logits. `host_rows` is the host's copy of `rows`.
        `logits` is unchanged, except in masked rows that ask for no log-probabilities.
        """
        tokens = self._choose(logits, rows, positions, host_rows, masks)
        if self._is_penalized[host_rows].any():
            count_tokens(tokens, rows, self._penalties)
        return tokens

    def sample_runs(
        self,
        logits: Tensor,
        rows: Tensor,
        positions: Tensor,
        host_rows: np.ndarray,
        drafts: Tensor,
        masks: TokenMasks | None = None,
    ) -> Tensor:
        """As `sample`, for runs of a token and its `drafts`, [n, depth].

        What follows a draft other than the token sampled before it is `REJECTED`.
        """
        width = 1 + drafts.shape[1]
        if width == 1:
            return self.sample(logits, rows, positions, host_rows, masks)
        if not self._is_penalized[host_rows].any():
            return without_rejected(self._choose(logits, rows, positions, host_rows, masks), drafts)
        columns: list[Tensor] = []
        for place in range(width):  # each token's penalties count the tokens before it
            scores, own_rows, own_positions = (
                each[place::width].clone(memory_format=torch.contiguous_format)
                for each in (logits, rows, positions)
            )
            own_masks = masks and masks.every(width, place)
            tokens = self._choose(scores, own_rows, own_positions, host_rows[::width], own_masks)
            if place:
                tokens = tokens.where(columns[-1] == drafts[:, place - 1], REJECTED)
            count_tokens(tokens, own_rows, self._penalties)
            columns.append(tokens)
        return torch.stack(columns, dim=1).flatten()

    def is_plain(self, rows: list[int]) -> bool:
        """Whether `sample_padded` does all that these rows ask for."""
        host_rows = np.array(rows, dtype=np.int64)
        return not self._is_adjusted[host_rows].any() and self.num_logprobs(host_rows) is None

    def sample_padded(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """For a graph. Padding's row of -1 becomes the spare one."""
        rows = rows % (self._spare_row + 1)
        return sample_tokens(logits, rows, positions, self._state, self._vocab_size)

    def num_logprobs(self, host_rows: np.ndarray) -> int | None:
        """The largest `logprobs` that any of these rows asks for."""
        most = int(self._num_logprobs[host_rows].max(initial=NO_LOGPROBS))
        return None if most == NO_LOGPROBS else most

    def warm_up(self, logits: Tensor) -> None:
        """Launch every kernel, with the most scratch memory that such logits can need."""
        rows = logits.new_full((len(logits),), self._spare_row, dtype=torch.int32)
        positions = torch.zeros_like(rows)
        adjusted = adjust_logits(logits, rows, positions, self._penalties, self._edits)
        bits = np.full((len(logits), cdiv(self._vocab_size, 32)), -1, dtype=np.int32)
        for each in (logits, adjusted):
            self._mask(each, TokenMasks(np.arange(len(logits), dtype=np.int32), bits))
            tokens = sample_tokens(each, rows, positions, self._state, self._vocab_size)
        count_tokens(tokens, rows, self._penalties)

    def _choose(
        self,
        logits: Tensor,
        rows: Tensor,
        positions: Tensor,
        host_rows: np.ndarray,
        masks: TokenMasks | None,
    ) -> Tensor:
        if self._is_adjusted[host_rows].any():
            logits = adjust_logits(logits, rows, positions, self._penalties, self._edits)
        elif masks and self.num_logprobs(host_rows[masks.indices]) is not None:
            logits = logits.clone()
        if masks:
            self._mask(logits, masks)
        return sample_tokens(logits, rows, positions, self._state, self._vocab_size)

    def _mask(self, logits: Tensor, masks: TokenMasks) -> None:
        mask_logits(logits, self._upload(masks.indices), self._upload(masks.bits))

    def _list_edits(self, sequence: Sequence) -> tuple[dict[int, float], int]:
        """Biases by token, led by the tokens that min_tokens masks, and how many those are."""
        params = sequence.spec.params
        # A constraint's own masks see to min_tokens, as a stop token may be all that it allows.
        stops = sequence.stop_ids if params.min_tokens and not sequence.spec.constraint else ()
        edits = {token: 0.0 for token in stops if token < self._vocab_size}
        num_stops = len(edits)
        if params.logit_bias:
            edits.update(item for item in params.logit_bias.items() if item[0] < self._vocab_size)
        assert len(edits) <= MAX_EDITS
        return edits, num_stops

    def _write_edits(self, edits: dict[int, dict[int, float]]) -> None:
        self._is_adjusted[list(edits)] = True
        cells = [row * MAX_EDITS + slot for row in edits for slot in range(len(edits[row]))]
        ids = [token for biases in edits.values() for token in biases]
        values = [bias for biases in edits.values() for bias in biases.values()]
        self._write(self._edits.ids, np.array(cells, np.int64), np.array(ids, np.int32))
        self._write(self._edits.biases, np.array(cells, np.int64), np.array(values, np.float32))

    def _rebuild_counts(self, sequences: list[Sequence]) -> None:
        counts = self._penalties.counts
        rows = np.array([sequence.row for sequence in sequences])
        self._is_penalized[rows] = self._is_adjusted[rows] = True
        counts.index_fill_(0, self._upload(rows), 0)

        # Only the repetition penalty looks at the prompt.
        prompts = {
            each.row: each.spec.prompt for each in sequences if _repetition(each.spec.params) != 1
        }
        if prompts:
            counts.view(-1).index_fill_(0, self._upload(self._cells(prompts)), ONLY_IN_PROMPT)
        outputs = {each.row: each.tokens[len(each.spec.prompt) :] for each in sequences}
        if any(outputs.values()):
            cells, repeats = np.unique(self._cells(outputs), return_counts=True)
            self._write(counts, cells, np.minimum(repeats, MAX_COUNT).astype(np.int16))

    def _cells(self, tokens: dict[int, list[int]]) -> np.ndarray:
        """Where each row's tokens lie in the flattened table of counts."""
        ids = np.concatenate([np.array(each, np.int64) for each in tokens.values()])
        rows = np.repeat(list(tokens), [len(each) for each in tokens.values()])
        cells: np.ndarray = rows * self._penalties.counts.shape[1] + ids
        return cells[ids < self._vocab_size]  # a prompt may hold ids that are never sampled

    def _write(self, table: Tensor, cells: np.ndarray, values: np.ndarray) -> None:
        table.view(-1).index_copy_(0, self._upload(cells), self._upload(values))

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)


def without_rejected(tokens: Tensor, drafts: Tensor) -> Tensor:
    """In place: [n * (1 + depth)] tokens keep, in each run, those up to the first wrong draft."""
    runs = tokens.view(len(drafts), -1)
    runs[:, 1:].masked_fill_((runs[:, :-1] != drafts).cumsum(dim=1) > 0, REJECTED)
    return tokens


def _float_settings(params: SamplingParams) -> tuple[float, ...]:
    temperature = 1.0 if params.temperature is None else params.temperature
    # People mean greedy by top_k=1, where the usual rule would sample among tied leaders.
    greedy = temperature < MIN_TEMPERATURE or params.top_k == 1
    return (
        0.0 if greedy else temperature,
        max(params.top_p or 1.0, MIN_TOP_P),
        params.min_p or 0.0,
        _repetition(params),
        params.presence_penalty,
        params.frequency_penalty,
    )


def _repetition(params: SamplingParams) -> float:
    return params.repetition_penalty or 1.0


def _has_penalty(params: SamplingParams) -> bool:
    return _repetition(params) != 1 or params.presence_penalty != 0 or params.frequency_penalty != 0
