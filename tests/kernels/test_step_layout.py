"""The kernels that make what a step's layers read: tokens, positions, and RoPE's angles."""

import pytest
import torch

from tokenmill.kernels.next_inputs import (
    ON_DEVICE,
    advance,
    advance_reference,
    fill_in,
    fill_in_reference,
)
from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.kernels.rope import rotation_at, rotation_at_reference
from tokenmill.layers.rope import plain_frequencies


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("function", [fill_in, fill_in_reference])
def test_only_decodes_are_filled_in(function, kernel_device):
    table = integers([range(100, 500), range(1000, 1400)], kernel_device)
    cells = integers([*range(299, -1, -1), 7, -1], kernel_device)
    buffer = integers([[ON_DEVICE] * 300 + [5, 0, ON_DEVICE, ON_DEVICE]] * 2, kernel_device)
    function(buffer[:, :302], table, cells)
    untouched = [5, 0, ON_DEVICE, ON_DEVICE]
    assert buffer.tolist() == [[*range(n + 299, n - 1, -1), *untouched] for n in (100, 1000)]


@pytest.mark.parametrize("function", [advance, advance_reference])
def test_rows_advance_but_padding_does_not(function, kernel_device):
    table = integers([[9] * 4] * 2, kernel_device)
    rows, positions, tokens = integers([[2, 0, -1], [10, 20, 30], [77, -1, 5]], kernel_device)
    function(table, TokenPlaces(rows, positions), tokens)
    assert table.tolist() == [[0, 9, 77, 9], [21, 9, 11, 9]]


@pytest.mark.parametrize("function", [rotation_at, rotation_at_reference])
@pytest.mark.parametrize("has_axes, axes_given", [(False, False), (True, False), (True, True)])
def test_angles_stay_exact_in_long_contexts(function, has_axes, axes_given, kernel_device):
    frequencies = plain_frequencies(5e5, 80).to(kernel_device)
    axes = torch.arange(40, device=kernel_device) % 3 if has_axes else None
    positions = integers([[0, 1, 131_071, 9_999_999], [4, 3, 2, 1], [7, 7, 8, 8]], kernel_device)

    got = function(positions if axes_given else positions[0], frequencies, axes, 1.25)

    by_frequency = positions.T[:, axes] if axes_given else positions[0, :, None]
    angles = (by_frequency * frequencies).double()
    assert (got - 1.25 * torch.cat([angles.cos(), angles.sin()], dim=1)).abs().max() < 1e-6
