from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch

from tokenmill.kernels import launch
from tokenmill.kernels.latent.shares import ITEM_KEYS, UNSPLIT, AbsorbedPlanner
from tokenmill.kernels.latent.slices import SLICE_KEYS, ExpansionPlanner
from tokenmill.kernels.latent.widths import Widths

H100 = launch.Hardware(capability=90, processors=132, shared_memory=232_448)
CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def on_an_h100():
    with mock.patch.object(launch, "_installed", return_value=H100):
        yield


def widths(heads):
    return Widths(heads, rank=512, plain=128, rope=64, value=128)


def absorbed_planner(heads, has_chunks=False):
    dtype = torch.bfloat16
    return AbsorbedPlanner(widths(heads), dtype, dtype, CPU, has_chunks=has_chunks)


def expansion_planner(heads=128, device=GPU):
    return ExpansionPlanner(widths(heads), torch.bfloat16, device)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("lengths", [[4096] * 64, [131_072], [100_000] + [50] * 500])
def test_every_processor_gets_an_equal_share(heads, lengths):
    planner = absorbed_planner(heads)
    shares, items, _ = planner.tables(np.array(lengths, dtype=np.int32), [])
    programs = len(shares) * -(-heads // planner.tiles.pairs)
    assert programs == H100.processors * planner.tiles.programs
    costs = items[:, 3] - items[:, 2] + ITEM_KEYS * (items[:, 2] == 0)
    loads = [costs[first:end].sum() for first, end in shares]
    assert max(loads) <= np.mean(loads) + ITEM_KEYS + planner.tiles.keys


@pytest.mark.parametrize("heads", [5, 16, 128])
def test_items_cover_each_context_once_and_fit_their_tables(heads):
    random = np.random.default_rng(0)
    for _ in range(40):
        longest = int(random.choice([2, 100, 5000, 200_000]))
        lengths = random.integers(1, longest, random.choice([0, 1, 3, 300]), dtype=np.int32)
        starts = random.integers(0, longest, random.choice([0, 1, 6])).tolist()
        chunks = [(start, start + int(random.integers(1, 30))) for start in starts]
        seen = [*lengths, *(p + 1 for chunk in chunks for p in range(*chunk))]  # by each token
        planner = absorbed_planner(heads, bool(chunks))
        shares, items, merges = tables = planner.tables(lengths, chunks)

        shapes = planner.table_shapes(len(seen), len(lengths), len(chunks))
        assert all(len(table) <= rows for table, (rows, _) in zip(tables, shapes, strict=True))
        assert [item for share in shares for item in range(*share)] == list(range(len(items)))
        reached, parts = [0] * len(seen), defaultdict(list)
        for token, count, start, stop, part in items.tolist():
            assert count * min(heads, planner.tiles.pairs) <= planner.tiles.pairs
            assert reached[token : token + count] == [start] * count and start < stop
            reached[token : token + count] = [stop] * count
            parts[token, count].append(part)
        assert all(stop >= length for stop, length in zip(reached, seen, strict=True))
        split = {tile: each for tile, each in parts.items() if each != [UNSPLIT]}
        assert split == {(t, n): list(range(first, first + many)) for t, n, first, many in merges}
        numbers = [part for each in split.values() for part in each]
        assert numbers == list(range(len(numbers))) and len(numbers) <= 2 * len(shares)


@pytest.mark.parametrize(
    "chunks, expanded",
    [
        ([(0, 200)], [False]),  # too little work to give up a graph for
        ([(0, 2000)], [True]),
        ([(100_000, 100_165)], [False]),
        ([(100_000, 100_180)], [True]),
        ([(50_000, 50_020), (0, 4000), (0, 200), (0, 9)], [False, True, True, False]),
    ],
)
def test_chunks_are_expanded_where_that_is_quicker(chunks, expanded):
    assert expansion_planner().choose(chunks) == expanded


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("sequences", [1, 4, 32])
def test_larger_steps_than_the_largest_graph_all_expand(heads, sequences):
    planner = expansion_planner(heads)
    most = planner.most_absorbed_tokens(sequences)
    largest = 0
    for fresh in range(sequences + 1):
        for size in range(170, 2000, 10):
            chunks = [(0, size)] * fresh + [(100_000, 100_170)] * (sequences - fresh)
            if not any(planner.choose(chunks)):
                largest = max(largest, sum(stop - start for start, stop in chunks))
    assert 0.95 * most < largest <= most


def test_slices_are_bounded_and_shared():
    """M3"""
    chunks = [(0, 100)] * 30 + [(100_000, 100_200)]
    slices = expansion_planner(device=CPU).plan(7, chunks).slices
    assert [each.keys for each in slices] == [SLICE_KEYS] * 12 + [103_200 - 12 * SLICE_KEYS]
    assert [len(each.pieces) for each in slices] == [31] + [1] * 12
    assert all(table.data_ptr() % 16 == 0 for s in slices for table in (s.pieces, s.tiles))
