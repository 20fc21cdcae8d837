"""Time transformers' `generate` on the requests that tokenmill is given."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from tokenmill.bench.workload import Request

PAD_ID = 0
WARMUP_TOKENS = 4


def load(
    source: str,
    *,
    dtype: str,
    device: torch.device,
    random_weights: bool,
    auto: Any = AutoModelForCausalLM,
) -> PreTrainedModel:
    # cuDNN's attention plans anew for each length, which a short warm-up would not cover.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if random_weights:
        with device:
            config = AutoConfig.from_pretrained(source)
            model = auto.from_config(config, dtype=getattr(torch, dtype))
    else:
        model = auto.from_pretrained(source, dtype=dtype).to(device)
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=PAD_ID)  # and no EOS
    return model.eval()


def output_rate(model: PreTrainedModel, requests: Sequence[Request], batch_size: int) -> float:
    """Tokens a second. A batch runs to its longest output, but only wanted tokens are counted."""
    batches = [requests[i : i + batch_size] for i in range(0, len(requests), batch_size)]
    inputs = [left_padded(batch, model.device) for batch in batches]
    generate(model, inputs[0], WARMUP_TOKENS)
    started = time.monotonic()
    for batch, tensors in zip(batches, inputs, strict=True):
        generate(model, tensors, max(request.output_len for request in batch))
    return sum(request.output_len for request in requests) / (time.monotonic() - started)


def left_padded(batch: Sequence[Request], device: torch.device) -> dict[str, torch.Tensor]:
    width = max(len(request.prompt) for request in batch)
    ids = torch.full((len(batch), width), PAD_ID)
    mask = torch.zeros_like(ids)
    for row, request in enumerate(batch):
        ids[row, -len(request.prompt) :] = torch.tensor(request.prompt)
        mask[row, -len(request.prompt) :] = 1
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


@torch.inference_mode()
def generate(model: PreTrainedModel, inputs: dict[str, torch.Tensor], length: int) -> None:
    tokens = model.generate(**inputs, max_new_tokens=length).cpu()  # waits for the device
    if tokens.shape[1] != inputs["input_ids"].shape[1] + length:
        raise RuntimeError("transformers stopped early, so its time would not be comparable")
