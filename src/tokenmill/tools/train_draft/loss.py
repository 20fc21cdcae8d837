"""Cross-entropy against the target's distribution over the draft vocabulary."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.tools.train_draft.teacher import Lesson

STEP_DECAY = 0.8
LOGITS_AT_ONCE = 1 << 26

Autocast = Callable[[], AbstractContextManager[object]]


def backpropagate(
    outputs: Tensor,
    lm_head: Callable[[Tensor], Tensor],
    lesson: Lesson,
    target_weight: Tensor,
    divisor: int,
    autocast: Autocast,
) -> Tensor:
    """Adds the gradients of the unrolled head's `outputs`, and returns their loss.

    The logits of all steps would outweigh everything else, so they exist a slice at a time.
    """
    steps = torch.arange(len(outputs), device=outputs.device)[:, None]
    counts = lesson.is_draftable & (lesson.depths >= steps)
    weights = counts * STEP_DECAY**steps / divisor
    gradient, total = torch.empty_like(outputs), outputs.new_zeros(())
    size = max(1, LOGITS_AT_ONCE // (len(outputs) * len(target_weight)))
    for start in range(0, outputs.shape[1], size):
        part = slice(start, start + size)
        wanted = F.linear(lesson.states[part], target_weight).float().softmax(dim=1)
        states = outputs[:, part].detach().requires_grad_()
        with autocast():
            logits = lm_head(states)
        losses = -(logits.float().log_softmax(dim=2) * wanted).sum(dim=2)
        loss = (losses * weights[:, part]).sum()
        loss.backward()
        assert states.grad is not None
        gradient[:, part] = states.grad
        total += loss.detach()
    outputs.backward(gradient)
    return total
