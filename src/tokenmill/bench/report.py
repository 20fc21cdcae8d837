"""Everything known about one run, as the mapping that is printed and saved."""

from __future__ import annotations

import platform
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from typing import Any

import torch

from tokenmill.bench import figures
from tokenmill.bench.driver import Run
from tokenmill.bench.floor import Ceilings, time_floor
from tokenmill.engine.info import EngineInfo
from tokenmill.version import __version__

_NO_LIMIT = "the floor is for one device, and knows nothing of what passes between ranks"


@dataclass(frozen=True)
class Startup:
    total_s: float
    phases_s: dict[str, float]


def build_report(
    model: str,
    info: EngineInfo,
    run: Run,
    *,
    startup: Startup,
    memory: dict[str, int | None],
    ceilings: Ceilings | None,
) -> dict[str, Any]:
    requests = run.measurements
    input_tokens = sum(request.input_len for request in requests)
    return {
        "engine": {
            "model": model,
            "backend": "tokenmill",
            "version": __version__,
            "dtype": info.dtype,
            "kv_cache_dtype": info.kv_cache_format,
            "quantization": None if info.weight_format == info.dtype else info.weight_format,
            "max_sequence_length": info.max_model_len,
        },
        "machine": {"name": info.device_name, "device": info.device, "versions": versions()},
        "world_info": {
            "world_size": info.ranks,
            "mode": info.mode,
            "max_batch_size": info.max_num_seqs,
            "max_num_tokens": info.max_num_batched_tokens,
        },
        "request_info": figures.request_info(requests) | {"concurrency": run.concurrency},
        "performance": figures.performance(requests, num_devices=info.ranks),
        "streaming_metrics": figures.streaming_metrics(requests),
        "decoding_stats": _decoding_stats(info, run),
        "dataset": figures.length_stats(requests),
        "startup": asdict(startup),
        "memory": memory,
        "kv_cache": {
            "capacity_tokens": info.kv_cache_tokens,
            "prefix_hit_rate": sum(request.cached_len for request in requests) / input_tokens,
            "preemptions": run.preemptions,
        },
        "limit": _limit(info, run, ceilings),
    }


def memory_use(info: EngineInfo, others_bytes: int = 0) -> dict[str, int | None]:
    """Call while the engine runs. `others_bytes` is what other processes are known to hold."""
    device = torch.device(info.device)
    peak = outside = None
    if device.type == "cuda" and info.ranks == 1:  # ranks have processes of their own
        peak = torch.cuda.max_memory_reserved(device)
        outside = bytes_in_use(device) - others_bytes - torch.cuda.memory_reserved(device)
    return {
        "peak_bytes": peak,
        "outside_torch_bytes": outside,
        "budget_bytes": info.memory_budget_bytes,
    }


def bytes_in_use(device: torch.device) -> int:
    """On the whole card, by every process."""
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def versions() -> dict[str, str]:
    found = {"tokenmill": __version__}
    found |= {name: _version(name) for name in ("torch", "triton", "transformers")}
    found["python"] = platform.python_version()
    if torch.version.cuda and torch.cuda.is_available():
        found["cuda"] = torch.version.cuda
    return found


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _decoding_stats(info: EngineInfo, run: Run) -> dict[str, Any] | None:
    if info.speculation is None:
        return None
    return figures.decoding_stats(run.measurements) | {
        "drafts": info.speculation,
        "num_draft_tokens": run.draft_tokens,
        "num_accepted_draft_tokens": run.accepted_tokens,
    }


def _limit(info: EngineInfo, run: Run, ceilings: Ceilings | None) -> dict[str, Any]:
    if info.cost is None or ceilings is None:
        return {"share": None, "reason": _NO_LIMIT}
    slots = min(run.concurrency, info.max_num_seqs, len(run.measurements))
    floor_of = partial(
        time_floor, run.measurements, slots=slots, dtype=info.dtype, ceilings=ceilings
    )
    floor, elapsed = floor_of(cost=info.cost), figures.elapsed(run.measurements)
    limit = {
        "read_bytes_s": ceilings.read,
        "matmul_flop_s": ceilings.matmul,
        "bounds_ms": {name: 1e3 * seconds for name, seconds in asdict(floor).items()},
        "floor_ms": 1e3 * floor.seconds,
        "share": floor.seconds / elapsed,
    }
    left_out = []
    if any(request.image_len for request in run.measurements):
        left_out.append("the vision tower, and decoding and resizing images")
    if info.speculation:
        left_out.append("drafts, which can lift the share above 100%")
    if left_out:
        limit["leaves_out"] = "; ".join(left_out)
    if info.cost.idle_expert_bytes and slots > 1:
        even = floor_of(cost=info.cost.with_even_routing(slots))
        limit["share_with_even_routing"] = even.seconds / elapsed
    return limit
