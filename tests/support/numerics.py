"""Comparing results in several number formats."""

import torch

from tokenmill.kernels.fp8 import Fp8Input, Fp8Tensor

# About two roundings of each format; float32 allows for the order of long sums.
ROUNDING = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
OUTPUT_FORMATS = ["plain", "fixed scale", "scale per token", "scale per group"]


def relative_error(got, want):
    got, want = got.double().cpu(), want.double().cpu()
    return ((got - want).norm() / want.norm()).item()


def wanted_input(output_format, device, scale=0.02):
    if output_format == "plain":
        return None
    if output_format == "fixed scale":
        return Fp8Input(torch.tensor([scale], device=device))
    return Fp8Input(group=128 if output_format == "scale per group" else None)


def assert_same_activation(got, want, rows=slice(None)):
    assert type(got) is type(want)
    assert got.dtype == want.dtype
    tolerance = ROUNDING[want.dtype]
    if isinstance(want, Fp8Tensor):
        assert (got.scale.shape, got.group) == (want.scale.shape, want.group)
        # An error e moves a share of about e / step of the values by one FP8 step of 2**-3.5.
        tolerance = (tolerance * 2**-3.5) ** 0.5
    assert relative_error(got.float()[rows], want.float()[rows]) < tolerance
