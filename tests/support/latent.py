"""For latent attention: caches, steps, tiny models, and a way to steer engines onto one form."""

import numpy as np
import torch

from tests.support.checkpoints import change_tensors, tensors_of
from tests.support.tiny_models import write_tiny_model
from tokenmill.kernels.fp8 import FP8, dynamic_scale, to_fp8
from tokenmill.kernels.latent import slices
from tokenmill.kernels.latent.shares import AbsorbedPlanner
from tokenmill.kernels.latent.slices import ExpansionPlanner
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces

LATENT_SCALE = 2**-4


def poisoned_latents(widths, cached, device, *, rows, length, page_size=16):
    """Pages in random order, with NaN wherever nothing has been written."""
    pages = rows * -(-length // page_size) + 1
    table = torch.randperm(pages)[1:].view(rows, -1).to(device, torch.int32)

    def nans(*tail, dtype=cached):
        return torch.full((pages, 1, page_size, *tail), torch.nan, device=device).to(dtype)

    keys, latents = nans(widths.rope), nans(widths.rank)
    if cached != FP8:
        return PagedKV(keys, latents, table)
    return PagedKV(keys, latents, table, 1.0, LATENT_SCALE, nans(dtype=torch.float32))


def fill_latents(kv, row, length, mean=0.0):
    """Store random latents and keys; return their true values in float64."""
    device, truth = kv.keys.device, []
    positions = torch.arange(length, device=device)
    slots = kv.page_table[row, positions // kv.page_size].long(), 0, positions % kv.page_size
    for cache, scale in ((kv.values, kv.value_scale), (kv.keys, 1.0)):
        x = torch.randn(length, cache.shape[3], device=device)
        x = x * 2 * torch.rand_like(x[:, :1]) + mean
        if cache is kv.keys and kv.key_token_scales is not None:
            scale = dynamic_scale(x)
            kv.key_token_scales[slots] = scale[:, 0]
        stored = to_fp8(x, scale) if cache.dtype == FP8 else x.to(cache.dtype)
        cache.view(torch.uint8)[slots] = stored.view(torch.uint8)
        truth.append((stored.float() * scale).double())
    return truth


def plan_latent_step(kv, widths, dtype, lengths, absorbed=(), expanded=(), padding=0):
    """Decodes take the first rows, and chunks (start, stop) the next -> places, work, expansion."""
    device = kv.keys.device
    spans = [(length - 1, length) for length in lengths] + [*absorbed, *expanded]
    rows = [row for row, span in enumerate(spans) for _ in range(*span)] + [-1] * padding
    positions = [position for span in spans for position in range(*span)] + [0] * padding
    planner = AbsorbedPlanner(widths, dtype, kv.keys.dtype, device, has_chunks=bool(absorbed))
    tables = planner.tables(np.array(lengths, dtype=np.int32), list(absorbed))

    def tensor(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    shapes = planner.table_shapes(len(rows), len(lengths), len(absorbed))
    padded = [
        tensor(np.pad(table, ((0, capacity - len(table)), (0, 0))))
        for table, (capacity, _) in zip(tables, shapes, strict=True)
    ]
    work, expansion = planner.work(tensor([len(each) for each in tables]), *padded), None
    if expanded:
        first_token = len(lengths) + sum(stop - start for start, stop in absorbed)
        expansion = ExpansionPlanner(widths, dtype, device).plan(first_token, expanded)
    return TokenPlaces(tensor(rows), tensor(positions)), work, expansion


FORMS = {
    "absorbed": lambda index: False,
    "expanded": lambda index: True,
    "both": lambda index: index % 2 == 0,
}


def force_form(monkeypatch, form, slice_keys=20):
    """For every chunk, however short. Slices become small enough for a short context to span."""

    def choose(_, chunks):
        return [FORMS[form](index) for index in range(len(chunks))]

    monkeypatch.setattr(ExpansionPlanner, "choose", choose)
    monkeypatch.setattr(slices, "SLICE_KEYS", slice_keys)


TINY_DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}


def write_tiny_deepseek(folder, version="v3", **overrides):
    """M5: V3's correction biases are large, and make every biased score negative."""
    folder = write_tiny_model(folder, f"deepseek_{version}", **TINY_DEEPSEEK | overrides)
    generator = torch.Generator().manual_seed(0)
    biases = {
        name: 0.2 * torch.randn(each.shape, generator=generator) - 9
        for name, each in tensors_of(folder).items()
        if name.endswith("e_score_correction_bias")
    }
    change_tensors(folder, biases)
    return folder
