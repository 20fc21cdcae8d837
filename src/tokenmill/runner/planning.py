"""The planners that turn a step into work for a model's kind of attention."""

from typing import NamedTuple

import torch

from tokenmill.kernels.attention.work import AttentionPlanner
from tokenmill.kernels.latent.shares import AbsorbedPlanner
from tokenmill.kernels.latent.slices import ExpansionPlanner
from tokenmill.layers.attention import CacheSpec
from tokenmill.layers.latent_attention import LatentCacheSpec

Planner = AttentionPlanner | AbsorbedPlanner


class Planners(NamedTuple):
    decodes: Planner  # of steps that have nothing else
    mixed: Planner
    expansions: ExpansionPlanner | None = None


def make_planners(spec: CacheSpec, dtype: torch.dtype, device: torch.device) -> Planners:
    if not isinstance(spec, LatentCacheSpec):
        heads = spec.heads
        planner = AttentionPlanner(heads.query, heads.kv, heads.size, dtype, spec.dtype, device)
        return Planners(planner, planner)
    return Planners(
        AbsorbedPlanner(spec.widths, dtype, spec.dtype, device, has_chunks=False),
        AbsorbedPlanner(spec.widths, dtype, spec.dtype, device, has_chunks=True),
        ExpansionPlanner(spec.widths, dtype, device),
    )
