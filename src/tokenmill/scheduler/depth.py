"""How many tokens to draft: as many as pay, by measured acceptance and step time."""

import math
from collections import Counter, defaultdict, deque
from itertools import accumulate
from statistics import median_low

Load = tuple[int, int]  # steps of one load and depth take about equally long

FADING = 0.95  # of what is known about acceptance, with each step that drafts
IDLE_FADING = 0.995  # and with each that does not
MOST_WEIGHT = 4  # in sequences, of one step: a crowd must not outvote those who come after it
MARGIN = 0.01  # that each further draft must gain, so that noise starts no drafting
PROBE_SHARE = 0.01  # of the time: the most that trying other depths may lose
PROBE_STEPS = 16  # at least so many lie between two tries
_TIMINGS = 5  # kept for each load and depth
_SHORT_CONTEXT = 512  # below this, attention hardly counts


def load_of(lengths: list[int]) -> Load:
    """For decodes of these lengths."""
    context = max(sum(lengths) / len(lengths), _SHORT_CONTEXT)
    return round(2 * math.log2(len(lengths))), round(math.log2(context))


class Depths:
    """Always the most, as far as a step has room."""

    def __init__(self, most: int, most_sequences: int | None = None) -> None:
        self.most = most
        self._most_sequences = most_sequences or math.inf
        self.drafted_runs = self.draft_tokens = self.accepted_tokens = 0

    def choose(self, lengths: list[int], room: int, *, is_timed: bool) -> int:
        """For decodes of these lengths, in a step that has room for so many more tokens."""
        if len(lengths) > self._most_sequences:
            return 0
        return min(self.most, room // len(lengths))

    def note_accepted(self, depth: int, counts: list[int]) -> None:
        """How many of a step's drafts stood, for each sequence."""
        self.drafted_runs += len(counts)
        self.draft_tokens += depth * len(counts)
        self.accepted_tokens += sum(counts)

    def note_time(self, lengths: list[int], depth: int, seconds: float) -> None:
        """Of a step of decodes alone."""


class AdaptiveDepths(Depths):
    """The depth that yields most tokens a second, and now and then one beside it."""

    def __init__(self, most: int, most_sequences: int | None = None) -> None:
        super().__init__(most, most_sequences)
        # For each place in a run of drafts: how often it was reached, and how often it stood.
        self._reached, self._stood = [0.0] * most, [0.0] * most
        self._timings: dict[Load, list[deque[float]]] = defaultdict(
            lambda: [deque(maxlen=_TIMINGS) for _ in range(most + 1)]
        )
        self._spare_seconds = 0.0
        self._steps_since_probe = 0
        self._probes_deeper = True
        self._has_luck = False  # most of the last drafts stood

    def choose(self, lengths: list[int], room: int, *, is_timed: bool) -> int:
        limit = super().choose(lengths, room, is_timed=is_timed)
        costs = self._costs(load_of(lengths))[: limit + 1]
        if not costs:
            return 0
        yields = self._yields()
        # Hoping that one draft more costs nothing leads up the depths while acceptance allows.
        hopes = costs + costs[-1:] * (is_timed and len(costs) <= limit)
        best = max(range(len(hopes)), key=lambda d: yields[d] / hopes[d] / (1 + MARGIN) ** d)
        if not is_timed or best == len(costs) or not limit:
            return best
        return self._probe(best, limit, costs, yields)

    def note_accepted(self, depth: int, counts: list[int]) -> None:
        super().note_accepted(depth, counts)
        self._has_luck = 2 * sum(counts) > depth * len(counts)
        self._fade(FADING)
        weight = min(MOST_WEIGHT / max(len(counts), 1), 1)
        for count, sequences in Counter(counts).items():
            for place in range(min(count + 1, depth)):
                self._reached[place] += weight * sequences
                self._stood[place] += weight * sequences * (place < count)

    def note_time(self, lengths: list[int], depth: int, seconds: float) -> None:
        self._timings[load_of(lengths)][depth].append(seconds)
        self._spare_seconds += PROBE_SHARE * seconds
        if not depth:
            self._fade(IDLE_FADING)

    def _fade(self, factor: float) -> None:
        self._reached = [factor * each for each in self._reached]
        self._stood = [factor * each for each in self._stood]

    def _costs(self, load: Load) -> list[float]:
        """By depth, up to the first that has not been timed twice. One timing may be a fluke."""
        costs = []
        for timings in self._timings[load]:
            if len(timings) < 2:
                break
            costs.append(median_low(timings))
        return costs

    def _yields(self) -> list[float]:
        """By depth: the tokens that a sequence gains in a step."""
        chances, rate = [1.0], 0.5
        for reached, stood in zip(self._reached, self._stood, strict=True):
            rate = (stood + rate) / (reached + 1)  # unseen, a place is like the one before it
            chances.append(chances[-1] * rate)
        return list(accumulate(chances))

    def _probe(self, best: int, limit: int, costs: list[float], yields: list[float]) -> int:
        """`best`, or a neighbour if the time saved up covers what that is expected to lose."""
        if best == 0 and self._has_luck and len(costs) > 1 and costs[1] < 1.5 * costs[0]:
            return 1  # such luck pays, and may be the start of a passage that is easy to guess
        self._steps_since_probe += 1
        if self._steps_since_probe < PROBE_STEPS:
            return best
        other = best + 1 if best == 0 or (self._probes_deeper and best < limit) else best - 1
        cost = costs[other] if other < len(costs) else costs[best] * (other + 1) / (best + 1)
        if self._spare_seconds < cost - costs[best] * yields[other] / yields[best]:
            return best
        self._spare_seconds, self._steps_since_probe = 0.0, 0
        self._probes_deeper = not self._probes_deeper
        return other
