"""The scheduler's table of features, against a device that notes what each slot holds."""

import random
from collections import deque

import numpy as np
import pytest

from tokenmill import SamplingParams
from tokenmill.media.pictures import Media, Picture
from tokenmill.scheduler.features import FeatureRoom
from tokenmill.scheduler.plan import TEXT
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import SequenceSpec

LARGEST = 12


def random_spec(draw, number):
    """Of 30 pictures in all, so that requests share some, and one may show the same twice."""
    prompt, pictures = [], []
    for _ in range(draw.randint(0, 4)):
        prompt += [1] * draw.randint(0, 5)
        name = draw.randrange(30)
        pictures.append(Picture.of(np.array([name]), len(prompt), 1 + name % LARGEST))
        prompt += [0] * pictures[-1].tokens
    prompt += [1] * draw.randint(not prompt, 3)
    asked = SamplingParams(), draw.randint(1, 20), 0, frozenset(), draw.randint(0, 2)
    return SequenceSpec(number, prompt, *asked, media=Media(pictures) if pictures else None)


def check_step(plan, slots, room):
    encoded = [len(each.slots) for each in plan.encodings]
    assert len(encoded) <= 1 or sum(encoded) <= room.per_step
    for pixels, places in plan.encodings:
        slots.update((slot, (pixels.item(), n)) for n, slot in enumerate(places.tolist()))
    assert set(slots) <= set(range(room.slots))
    for chunk in plan.chunks:
        media, size = chunk.sequence.spec.media, chunk.stop - chunk.start
        wanted = {
            picture.start + n: (picture.pixels.item(), n)
            for picture in (media.pictures if media else ())
            for n in range(picture.tokens)
        }
        read = [TEXT] * size if chunk.slots is None else chunk.slots.tolist()
        assert size > 0
        assert list(map(slots.get, read)) == list(map(wanted.get, range(chunk.start, chunk.stop)))


@pytest.mark.parametrize("seed", range(40))
def test_every_token_reads_its_own_feature_and_all_requests_end(seed):
    """V2 and V5, under aborts, priorities, preemption, resets and the least room there can be."""
    draw = random.Random(seed)
    room = FeatureRoom(draw.choice([LARGEST, 20, 100]), draw.choice([1, 10, 100]))
    scheduler = Scheduler(
        num_pages=draw.choice([24, 200]),
        page_size=4,
        windows=(None,),
        max_num_seqs=6,
        max_num_batched_tokens=draw.choice([5, 16, 200]),
        enable_prefix_caching=draw.random() < 0.5,
        feature_room=room,
    )
    waiting, in_flight, slots = deque(random_spec(draw, n) for n in range(30)), None, {}
    for _ in range(5000):
        while waiting and draw.random() < 0.4:
            scheduler.add(waiting.popleft())
        if draw.random() < 0.05:
            scheduler.abort(draw.randrange(30))
        if draw.random() < 0.02:
            scheduler.reset_prefix_cache()
        if plan := scheduler.plan():
            check_step(plan, slots, room)
        if in_flight:
            scheduler.commit(in_flight, [0] * len(in_flight.sampled))
        in_flight = plan
        if not (waiting or scheduler.has_work):
            break
    assert not (waiting or scheduler.has_work)
    table = scheduler._features
    kept = np.concatenate([table._free, *table._slots_of.values()])
    assert sorted(kept) == list(range(room.slots))
