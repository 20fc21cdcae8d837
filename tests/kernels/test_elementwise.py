import pytest
import torch

from tests.support.numerics import OUTPUT_FORMATS, assert_same_activation, wanted_input
from tokenmill.kernels.fp8 import Fp8Input, quantize, quantize_reference
from tokenmill.kernels.norm import add_rms_norm, add_rms_norm_reference
from tokenmill.kernels.swiglu import swiglu, swiglu_reference


@pytest.mark.parametrize("output", OUTPUT_FORMATS)
@pytest.mark.parametrize("width, has_residual", [(576, True), (4096, False)])
def test_norm_matches_reference(width, has_residual, output, kernel_device, kernel_dtype):
    x, residual = torch.randn(2, 5, width, device=kernel_device).to(kernel_dtype)
    weight = torch.randn(width, device=kernel_device).to(kernel_dtype)
    arguments = x, residual if has_residual else None, weight, 0.1, wanted_input(output, x.device)

    (got, got_stream), (want, want_stream) = (
        add_rms_norm(*arguments),
        add_rms_norm_reference(*arguments),
    )

    assert_same_activation(got, want)
    assert torch.equal(got_stream, want_stream)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("output", OUTPUT_FORMATS)
def test_swiglu_matches_reference(output, kernel_device, kernel_dtype):
    gate_up = (2 * torch.randn(3, 2 * 2064, device=kernel_device)).to(kernel_dtype)
    gate_up[0, 0] = -200  # exp(200) overflows
    wanted = wanted_input(output, kernel_device)
    assert_same_activation(swiglu(gate_up, wanted), swiglu_reference(gate_up, wanted))


@pytest.mark.parametrize("output", OUTPUT_FORMATS[1:])
def test_quantize_matches_reference(output, kernel_device, kernel_dtype):
    x = torch.randn(4, 1040, device=kernel_device).to(kernel_dtype)
    wanted = wanted_input(output, kernel_device)
    assert_same_activation(quantize(x, wanted), quantize_reference(x, wanted, x.dtype))


def test_quantize_saturates_and_survives_a_row_of_zeros(kernel_device):
    x = torch.tensor([[1e6, -1e6, 3.0, 0.0], [0.0] * 4], device=kernel_device)

    fixed = quantize(x, Fp8Input(torch.tensor([0.5], device=kernel_device)))
    dynamic = quantize(x, Fp8Input())

    assert fixed.float().tolist() == [[224, -224, 3, 0], [0, 0, 0, 0]]
    assert dynamic.values.float().tolist() == [[448, -448, 2**-9, 0], [0, 0, 0, 0]]


def test_each_group_fits_its_own_scale():
    """The last group is partial, and one is all zeros."""
    peaks = torch.tensor([[448.0, 7.0, 0.0], [0.875, 896.0, 28.0]])
    x = peaks.repeat_interleave(128, dim=1)[:, :272] * torch.tensor([-1.0, 0.5]).repeat(136)

    got = quantize_reference(x, Fp8Input(group=128), x.dtype)

    assert torch.equal(got.scale, (peaks / 448).clamp_min(1e-12))
    assert torch.equal(got.float(), x)


@pytest.mark.parametrize("width, group", [(4112, 128), (272, 32), (96, 128)])
def test_kernel_fits_the_same_group_scales(width, group, kernel_device):
    x = (3 * torch.randn(3, width, device=kernel_device)).exp()
    wanted = Fp8Input(group=group)
    got, want = quantize(x, wanted), quantize_reference(x, wanted, x.dtype)
    torch.testing.assert_close(got.scale, want.scale, rtol=1e-6, atol=0)
    assert_same_activation(got, want)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    """K6"""
    tokens, width = 2**31 // 4096 + 8, 4096
    x = torch.empty(tokens, width, dtype=torch.bfloat16, device="cuda").normal_()
    weight = torch.ones_like(x[0])

    assert_same_activation(swiglu(x)[-4:], swiglu_reference(x[-4:]))
    normed, _ = add_rms_norm(x, None, weight, 1e-5)
    assert_same_activation(normed[-4:], add_rms_norm_reference(x[-4:], None, weight, 1e-5)[0])
