"""Reading rows of logits, as sampling and log-probabilities both do.

A score is a logit in float32, clamped to +-1e30, with NaN counted as the lowest. Differences of
scores are never NaN, so a broken row can neither hang a search nor derail it.
"""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.launch import Block, Pointer, kernel, tl


def to_scores(logits: Tensor) -> Tensor:
    return logits.float().nan_to_num(nan=-1e30).clamp_(-1e30, 1e30)


@kernel()
def load_scores(row_ptr: Pointer, ids: Block, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> Block:
    """Ids from VOCAB on get the lowest score. The row in memory is WIDTH long."""
    # Masking the load by VOCAB, which is often odd, would rule out wide loads.
    logits = tl.load(row_ptr + ids, mask=ids < WIDTH, other=float("-inf")).to(tl.float32)
    usable = logits > -1e30
    if VOCAB < WIDTH:
        usable &= ids < VOCAB
    return tl.where(usable, tl.minimum(logits, 1e30), -1e30)
