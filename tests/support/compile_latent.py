"""Launches of latent attention at DeepSeek's widths, to be diverted to the compiler."""

from unittest import mock

import torch

from tests.support.latent import plan_latent_step, poisoned_latents
from tokenmill.kernels.fp8 import FP8, Fp8Input
from tokenmill.kernels.latent import latent_attention
from tokenmill.kernels.latent.cache import LatentNorm, cache_latents
from tokenmill.kernels.latent.widths import Widths
from tokenmill.kernels.launch import hardware


def launch_step(heads, dtype, cached, *step, interleaved=True, rounding=None, rank=512):
    widths = Widths(heads, rank, plain=128, rope=64, value=128)
    kv = poisoned_latents(widths, cached, "cpu", rows=3, length=64, page_size=32)
    places, work, expansion = plan_latent_step(kv, widths, dtype, *step)
    tokens = len(places.rows)
    queries = cache_latents(
        torch.empty(tokens, heads, 192, dtype=dtype),
        torch.empty(tokens, rank + 64, dtype=dtype),
        torch.empty(tokens, 64),
        kv,
        places,
        LatentNorm(torch.empty(rank, dtype=dtype), 1e-6, rounding),
        interleaved,
    )
    up = torch.empty(heads, 256, rank, dtype=dtype)
    with mock.patch.object(torch, "mm"), mock.patch.object(torch, "bmm"):  # slow, and not used
        latent_attention(queries, up, kv, places, work, expansion, 0.1)


def launch_latent_kernels():
    """Each of them once."""
    launch_step(128, torch.bfloat16, FP8, [9], [], [(0, 2)])
    if hardware(torch.device("cpu")).capability == 90:  # whose own kernels take only rank 512
        launch_step(16, torch.bfloat16, FP8, [9])
        launch_step(16, torch.bfloat16, FP8, [9], rank=64)


def launch_latent_variants():
    launch_step(16, torch.bfloat16, FP8, [9])
    launch_step(16, torch.bfloat16, torch.bfloat16, [9])
    launch_step(128, torch.bfloat16, FP8, [9], [(0, 20)], [(0, 2)])
    launch_step(128, torch.bfloat16, torch.bfloat16, [9])
    launch_step(16, torch.float16, torch.float16, [9], [(0, 20)], [(0, 2)], interleaved=False)
    rounding = Fp8Input(group=128) if hardware(torch.device("cpu")).has_fp8 else None
    launch_step(16, torch.float32, torch.float32, [9], [], [(0, 2)], rounding=rounding)
    launch_step(16, torch.float32, FP8, [9])
