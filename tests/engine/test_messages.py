"""Requests on their way to another process."""

from dataclasses import replace
from enum import Enum

import numpy as np
import pytest

from tokenmill import SamplingParams
from tokenmill.engine.process.messages import AddEach
from tokenmill.engine.process.specs import PackedSpecs
from tokenmill.engine.process.wire import Unpacker, pack
from tokenmill.engine.sequencer import each_choice
from tokenmill.scheduler.sequence import SequenceSpec
from tokenmill.text.constraint import Constraint


class Label(str, Enum):  # noqa: UP042 (this kind prints as "Label.YES")
    YES = "yes"


def request(number, prompt, params, **others):
    return SequenceSpec(number, prompt, params, 1 + number, number, frozenset([2]), **others)


def sent(specs):
    """As they arrive, and the message's size."""
    data = pack(AddEach(PackedSpecs.of(specs)))
    [message] = Unpacker(AddEach).feed(data)
    # Checking the parameters again makes their lists tuples.
    arrived = [replace(each, params=replace(each.params)) for each in message.specs.unpack()]
    return arrived, len(data)


def test_what_sequences_share_travels_once():
    params, grammar = SamplingParams(n=100), Constraint("x" * 100_000)
    wholes = [request(100 * n, [n] * 10_000, params, constraint=grammar) for n in range(3)]
    specs = [spec for whole in wholes for spec in each_choice(whole)]

    arrived, size = sent(specs)

    assert arrived == specs and size < 150_000
    assert arrived[0].constraint is arrived[-1].constraint


def test_sequences_that_differ_in_any_one_field_stay_apart():
    first = request(0, [1, 2], SamplingParams())
    changes = {
        "prompt": [1, 3],
        "params": SamplingParams(top_k=4),
        "eos_ids": frozenset(),
        "priority": 3,
        "cache_salt": b"salt",
        "constraint": Constraint(allowed_token_ids=(5,)),
    }
    specs = [first, *(replace(first, **{name: each}) for name, each in changes.items()), first]
    assert sent(specs)[0] == specs


@pytest.mark.parametrize("yes", [np.array(["yes"])[0], Label.YES])
def test_any_kind_of_string_travels_as_its_text(yes):
    for form in ({"choice": [yes]}, {"regex": yes}):
        [arrived], _ = sent([request(0, [1], SamplingParams(stop=yes, structured_outputs=form))])
        wanted = arrived.params.structured_outputs
        assert arrived.params.stop == (wanted.choice or (wanted.regex,)) == ("yes",)
