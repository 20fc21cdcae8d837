"""One whole benchmark: start the engine, run the workload, stop, measure the ceilings."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import torch

from tokenmill.bench.ceilings import measure_ceilings
from tokenmill.bench.driver import draw_requests, run_requests
from tokenmill.bench.report import Startup, build_report, memory_use
from tokenmill.bench.workload import RandomWorkload, Request, has_images
from tokenmill.checkpoint.hub import locate
from tokenmill.config.sampling import SamplingParams
from tokenmill.llm import LLM
from tokenmill.text.tokenizer import has_tokenizer


def run_benchmark(
    model: str,
    settings: Mapping[str, Any],
    workload: RandomWorkload | list[Request],
    sampling: SamplingParams,
    *,
    concurrency: int | None,
    warmup: int,
    streaming: bool,
) -> dict[str, Any]:
    if not _wants_tokenizer(model, settings, workload):
        settings = {"skip_tokenizer_init": True, **settings}  # so that a config.json is enough

    started = time.monotonic()
    with LLM(model, **settings) as llm:
        frontend = llm._frontend
        info = frontend.info
        startup = Startup(time.monotonic() - started, dict(frontend.timer.phases))
        if isinstance(workload, RandomWorkload):
            workload = draw_requests(frontend, workload)
        run = run_requests(
            frontend,
            workload,
            sampling,
            concurrency=concurrency,
            warmup=warmup,
            streaming=streaming,
        )
        memory = memory_use(info)
    ceilings = None
    if info.cost is not None:
        ceilings = measure_ceilings(torch.device(info.device), [info.dtype, *info.cost.layer_flops])
    return build_report(model, info, run, startup=startup, memory=memory, ceilings=ceilings)


def _wants_tokenizer(
    model: str, settings: Mapping[str, Any], workload: RandomWorkload | list[Request]
) -> bool:
    requests = workload if isinstance(workload, list) else []
    if settings.get("tokenizer") or any(isinstance(request.prompt, str) for request in requests):
        return True
    # Some models write text between the tiles of an image.
    return has_images(workload) and has_tokenizer(
        locate(model, revision=settings.get("revision"), weights=False)
    )
