"""One whole benchmark of a server: probe it, warm it up, and run each load."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.bench.serve import probe
from tokenmill.bench.serve.client import connect
from tokenmill.bench.serve.load import Load, run_load
from tokenmill.bench.serve.prompts import dataset_prompts, random_prompts
from tokenmill.bench.serve.report import describe_run
from tokenmill.bench.serve.target import Target
from tokenmill.bench.workload import (
    RandomWorkload,
    Request,
    has_images,
    served_requests,
    with_other_images,
)
from tokenmill.errors import SettingsError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    target: Target
    model: str | None  # None: the first that the server lists
    workload: RandomWorkload | list[Request]
    loads: Sequence[Load]
    sampling: Mapping[str, Any]  # as fields of a request
    text_prompts: bool
    warmup: int
    timeout_s: float


async def run_benchmark(plan: Plan, report: dict[str, Any]) -> None:
    """Adds each run to `report` as it ends, so that an interrupted sweep keeps those it has."""
    candidates = _vocab_sizes_to_try(plan)
    async with connect(plan.target, plan.timeout_s) as client:
        fields = {"model": plan.model or await client.first_model(), **plan.sampling}
        vocab_size = await probe.choose_vocab_size(client, fields, candidates)
        salted = await probe.takes_cache_salt(client, fields, vocab_size)
        *timed, warmup = _prompts(plan, vocab_size)
        image_len = 0  # a dataset's images differ in size, and a reply gives only the total
        if isinstance(plan.workload, RandomWorkload) and plan.workload.images:
            image_len = await probe.count_image_tokens(client, fields, timed[0][0])
        elif has_images(plan.workload) and len(timed) > 1:
            logger.warning("every run has the same images, which a server may cache once encoded")
        report["server"] = {
            "url": plan.target.url,
            **fields,
            "prompts": _describe_prompts(plan, vocab_size),
            "cache_salt": salted,
        }

        def own_fields() -> dict[str, Any]:
            # Not seeded: it keeps a run apart from earlier uses of the same command.
            return fields | ({"cache_salt": secrets.token_hex(16)} if salted else {})

        if warmup:
            load = Load(plan.loads[0].concurrency)
            run = await run_load(
                client, with_other_images(warmup), own_fields(), load, "Warming up"
            )
            if run.failures:
                logger.warning("a warm-up request failed: %s", run.failures[0])
        for load, requests in zip(plan.loads, timed, strict=True):
            run = await run_load(client, requests, own_fields(), load)
            report.setdefault("runs", []).append(describe_run(run, image_len))


def _vocab_sizes_to_try(plan: Plan) -> tuple[int | None, ...]:
    needs_text = plan.text_prompts or plan.target.is_chat
    if isinstance(plan.workload, RandomWorkload):
        return (None,) if needs_text else (*probe.VOCAB_SIZES, None)
    with_ids = next((r for r in plan.workload if isinstance(r.prompt, list)), None)
    if with_ids and needs_text:
        raise SettingsError(f"{with_ids.origin}: chat and --text-prompts need text, not token ids")
    return (min(probe.VOCAB_SIZES),) if with_ids else (None,)


def _prompts(plan: Plan, vocab_size: int | None) -> list[list[Request]]:
    """For each load, and last for the warm-up."""
    workload = plan.workload
    if isinstance(workload, RandomWorkload):
        counts = [workload.count or served_requests(load.concurrency) for load in plan.loads]
        return list(random_prompts(workload, [*counts, plan.warmup], vocab_size))
    return list(dataset_prompts(workload, [*len(plan.loads) * [len(workload)], plan.warmup]))


def _describe_prompts(plan: Plan, vocab_size: int | None) -> str:
    if not isinstance(plan.workload, RandomWorkload):
        return "dataset"
    kind = f"ids below {vocab_size}" if vocab_size else "words"
    if images := plan.workload.images:
        width, height = images.size
        kind += f" and {images.count} {'frame' if images.as_video else 'image'}"
        kind += f"{'s' * (images.count > 1)} of {width}x{height}"
    return f"random {kind}, seed {plan.workload.seed}"
