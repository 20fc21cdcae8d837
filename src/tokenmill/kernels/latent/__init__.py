"""Causal attention over a paged cache of latents (MLA), for a step of decodes and chunks."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenmill.kernels.latent.absorbed import absorbed_attention
from tokenmill.kernels.latent.expanded import expanded_attention
from tokenmill.kernels.latent.shares import AbsorbedWork
from tokenmill.kernels.latent.slices import Expansion
from tokenmill.kernels.latent.widths import Queries
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces


def latent_attention(
    queries: Queries,
    up: Tensor,
    kv: PagedKV,
    places: TokenPlaces,
    work: AbsorbedWork,
    expansion: Expansion | None,
    scale: float,
) -> Tensor:
    """-> [tokens, heads * value]. Padding rows are left undefined.

    `up` is [heads, plain + value, rank]: each head's projection to its key, then to its value.
    The tokens' own latents must already be in the cache.
    """
    tokens, heads, plain = queries.plain.shape
    out = up.new_empty(tokens, heads, up.shape[1] - plain)
    if absorbed := tokens if expansion is None else expansion.first_token:
        query = up.new_empty(absorbed, heads, up.shape[2])
        _project_heads(queries.plain[:absorbed], up[:, :plain], query)
        latents = absorbed_attention(query, queries.rotated[:absorbed], kv, places, work, scale)
        _project_heads(latents, up[:, plain:].mT, out[:absorbed])
        del query, latents  # so that a step never holds the memory of both forms
    if expansion is not None:
        expanded_attention(queries, up, kv, places, expansion, scale, out)
    return out.flatten(1)


def _project_heads(x: Tensor, weights: Tensor, out: Tensor) -> None:
    """[tokens, heads, m] and [heads, m, n] -> [tokens, heads, n]. cuBLAS takes the strides."""
    torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))
