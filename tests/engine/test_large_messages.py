"""Pixels on their way to another process."""

import socket
import threading

import numpy as np
import pytest

from tokenmill import SamplingParams
from tokenmill.engine.process import inbox
from tokenmill.engine.process.messages import Abort, AddEach, Command
from tokenmill.engine.process.specs import PackedSpecs
from tokenmill.engine.process.wire import Unpacker, pack, pack_in_pieces
from tokenmill.engine.sequencer import each_choice
from tokenmill.media.pictures import Media, Picture
from tokenmill.scheduler.sequence import SequenceSpec


def adding(*sides, n=1):
    chance = np.random.default_rng(0)
    pixels = [chance.integers(0, 256, (1, side, side, 3), dtype=np.uint8) for side in sides]
    shifts = chance.integers(0, 99, (6000, 3), dtype=np.int32).T  # large, and not contiguous
    media = Media([Picture.of(each, start, 1) for start, each in enumerate(pixels)], shifts)
    whole = SequenceSpec(0, [1, 2, 3], SamplingParams(n=n), 1, 0, frozenset(), media=media)
    return AddEach(PackedSpecs.of(each_choice(whole))), media


def assert_brings(message, media):
    for spec in message.specs.unpack():
        assert np.array_equal(spec.media.shifts, media.shifts)
        for arrived, sent in zip(spec.media.pictures, media.pictures, strict=True):
            assert np.array_equal(arrived.pixels, sent.pixels) and arrived.key == sent.key


def test_pixels_go_once_for_all_choices_and_are_not_copied():
    message, media = adding(400, n=50)
    head, pixels, _ = pack_in_pieces(message)
    assert len(head) < 5000 and np.shares_memory(pixels, media.pictures[0].pixels)


@pytest.mark.parametrize("size", [7, 4099, 2**16, 2**22])
def test_messages_arrive_whole_however_the_stream_is_cut(size):
    message, media = adding(150, 20, 151, n=2)
    stream = b"".join(map(pack, [message, Abort([1]), message]))
    unpacker, arrived = Unpacker(Command), []
    for start in range(0, len(stream), size):
        for each in unpacker.feed(stream[start : start + size]):
            arrived.append(each)
            if isinstance(each, AddEach):
                assert_brings(each, media)
    assert list(map(type, arrived)) == [AddEach, Abort, AddEach] and not unpacker.is_midway


def test_the_engine_waits_one_turn_for_the_rest_of_a_message(monkeypatch):
    message, media = adding(1000)
    data = pack(message)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        link = inbox.Inbox(theirs, Command)
        ours.sendall(pack(Abort([1])) + data[:1000])
        assert list(link.commands(wait=False)) == [Abort([1])]

        monkeypatch.setattr(inbox, "_TURN_S", 60)
        threading.Timer(0.05, ours.sendall, [data[1000:]]).start()
        [arrived] = link.commands(wait=False)
        assert_brings(arrived, media)
