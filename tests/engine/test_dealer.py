from collections import Counter
from dataclasses import replace

import numpy as np

from tokenmill import SamplingParams
from tokenmill.engine.ranks.dealer import Dealer
from tokenmill.media.pictures import Media, Picture
from tokenmill.scheduler.sequence import SequenceSpec

SYSTEM = [1] * 600


def spec(number, prompt, salt=b""):
    return SequenceSpec(number, prompt, SamplingParams(), 1, 0, frozenset(), cache_salt=salt)


def test_a_sequence_goes_to_the_rank_with_the_fewest():
    dealer = Dealer(3, follow_prefixes=True)
    assert [dealer.deal(spec(n, [n])) for n in range(5)] == [0, 1, 2, 0, 1]
    assert [dealer.release(n) for n in (1, 4, 4, 99)] == [1, 1, None, None]
    assert (dealer.deal(spec(5, [5])), len(dealer)) == (1, 4)


def test_a_shared_system_prompt_does_not_crowd_one_rank():
    dealer = Dealer(4, follow_prefixes=True)
    counts = Counter(dealer.deal(spec(n, SYSTEM + [n] * 300)) for n in range(64))
    assert len(counts) == 4 and max(counts.values()) - min(counts.values()) <= 4


def test_a_conversation_returns_to_the_rank_that_has_it_cached():
    dealer = Dealer(4, follow_prefixes=True)
    first_turns = [SYSTEM + [n] * 300 for n in range(12)]
    homes = [dealer.deal(spec(n, prompt)) for n, prompt in enumerate(first_turns)]
    for n in range(12):
        dealer.release(n)
    for n in reversed(range(12)):
        assert dealer.deal(spec(n, first_turns[n] + [7] * 300)) == homes[n]
        dealer.release(n)
    assert homes[5] != 0 and dealer.deal(spec(20, first_turns[5], b"another user")) == 0


def test_only_the_same_image_is_a_familiar_prefix():
    def showing(number, shade):
        picture = Picture.of(np.full((1, 2, 2, 3), shade, np.uint8), 10, 4)
        return replace(spec(number, SYSTEM), media=Media([picture]))

    dealer = Dealer(3, follow_prefixes=True)
    assert [dealer.deal(showing(*each)) for each in enumerate([5, 6, 6])] == [0, 1, 1]
