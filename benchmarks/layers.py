"""Time the experts layer beside torch's grouped matmuls, and latent attention's decode, on a GPU.

PYTHONPATH=src python benchmarks/layers.py [ROW ...] [--json FILE]
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from rows import Result, ResultLog, attempt
from torch import Tensor

from tokenmill.checkpoint.reader import RandomReader
from tokenmill.config.settings import Settings
from tokenmill.kernels.experts.router import router_logits
from tokenmill.kernels.experts.routing import Routing, choose_experts
from tokenmill.kernels.fp8 import FP8
from tokenmill.kernels.latent.absorbed import absorbed_attention
from tokenmill.kernels.latent.shares import AbsorbedPlanner
from tokenmill.kernels.latent.widths import Widths
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces
from tokenmill.layers.experts import Experts
from tokenmill.layers.stored_experts import find_experts, read_router
from tokenmill.layers.weights import Weights
from tokenmill.quant.readers import read_quantization

CUDA, DTYPE = torch.device("cuda"), torch.bfloat16
RUNS = 8  # in a graph, each on other tokens, so that no weight is still in the cache
# Experts, choices, hidden size, and an expert's inner size.
MIXTURES = {"qwen3-30b": (128, 8, 2048, 768), "mixtral": (8, 2, 4096, 14336)}
FORMATS = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
TOKENS = (1, 64, 4096)
CACHES = {"bf16": DTYPE, "fp8": FP8}
HEADS_AND_BATCHES = ((16, 1), (16, 64), (128, 1), (128, 64))
CONTEXT, PAGE_SIZE = 4096, 32


def microseconds(runs: Sequence[Callable[[], object]]) -> float:
    """Of one run: the median of nine replays of a graph of them all."""
    runs[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for run in runs:
            run()
    times = []
    for _ in range(10):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / len(runs))
    return statistics.median(times[1:])


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=CUDA)


@functools.lru_cache(maxsize=1)
def build_experts(mixture: str, number_format: str) -> Experts:
    count, choices, hidden, inner = MIXTURES[mixture]
    quantization = read_quantization(Path(__file__).parent, FORMATS[number_format], Settings())
    block = Weights(RandomReader(CUDA, DTYPE, seed=0), quantization, "mlp")
    router = read_router(block.at("gate"), count, hidden)
    return Experts(router, Routing(choices), find_experts(block, count, hidden, inner))


def measure_experts(mixture: str, number_format: str, tokens: int) -> Result:
    layer = build_experts(mixture, number_format)
    torch.manual_seed(0)
    inputs = [normal(tokens, layer.router.shape[1]) for _ in range(RUNS)]
    rows = torch.zeros(tokens, dtype=torch.int32, device=CUDA)
    batch = SimpleNamespace(places=TokenPlaces(rows, rows))
    ours = microseconds([functools.partial(layer, x, batch) for x in inputs])
    if number_format != "bf16":
        return {"summary": f"{ours:8.1f} us", "us": ours}
    peer = microseconds([grouped_matmuls(layer, x, rows) for x in inputs])
    summary = f"{ours:8.1f} us, {ours / peer:.2f} times torch._grouped_mm's {peer:.1f}"
    return {"summary": summary, "us": ours, "peer_us": peer}


def grouped_matmuls(layer: Experts, x: Tensor, rows: Tensor) -> Callable[[], object]:
    """The layer's two matmuls alone, on its weights and its routing of `x`."""
    slots, _ = choose_experts(router_logits(x, layer.router), layer.routing, rows)
    ends = slots.flatten().bincount(minlength=layer.num_slots).cumsum(0).int()
    weights = layer.gate_up.values, layer.down.values
    operands = [(normal(slots.numel(), each.shape[2]), each.mT) for each in weights]
    return lambda: [torch._grouped_mm(*each, ends) for each in operands]


def measure_latent_decode(cache: str, heads: int, sequences: int) -> Result:
    cached, pages = CACHES[cache], sequences * CONTEXT // PAGE_SIZE
    planner = AbsorbedPlanner(
        Widths(heads, 512, 128, 64, 128), DTYPE, cached, CUDA, has_chunks=False
    )
    tables = planner.tables(np.full(sequences, CONTEXT, dtype=np.int32), [])
    counts = torch.tensor([len(each) for each in tables], dtype=torch.int32, device=CUDA)
    shapes = planner.table_shapes(sequences, sequences, 0)
    padded = [
        np.pad(t, ((0, n - len(t)), (0, 0))) for t, (n, _) in zip(tables, shapes, strict=True)
    ]
    work = planner.work(counts, *(torch.from_numpy(each).to(CUDA, torch.int32) for each in padded))
    rows = torch.arange(sequences, dtype=torch.int32, device=CUDA)
    places = TokenPlaces(rows, torch.full_like(rows, CONTEXT - 1))
    queries = normal(sequences, heads, 512), normal(sequences, heads, 64)

    def new_cache() -> PagedKV:
        keys, latents = (normal(pages, 1, PAGE_SIZE, width).to(cached) for width in (64, 512))
        table = torch.randperm(pages, device=CUDA).int().view(sequences, -1)
        scales = torch.ones(pages, 1, PAGE_SIZE, device=CUDA) if cached == FP8 else None
        return PagedKV(keys, latents, table, key_token_scales=scales)

    attend = functools.partial(absorbed_attention, *queries, places=places, work=work, scale=0.07)
    time = microseconds([functools.partial(attend, new_cache()) for _ in range(RUNS)])
    keys = sequences * CONTEXT
    read, operations = keys * 576 * cached.itemsize / time, 2 * keys * heads * (576 + 512) / time
    summary = f"{time:8.1f} us, {read / 1e6:.2f} TB/s, {operations / 1e6:.0f} TFLOP/s"
    return {"summary": summary, "us": time}


def all_rows() -> dict[str, Callable[[], Result]]:
    experts = {
        "experts/{}/{}/{}".format(*case): functools.partial(measure_experts, *case)
        for case in product(MIXTURES, FORMATS, TOKENS)
    }
    latent = {
        f"mla/{cache}/{heads}-heads/{batch}": functools.partial(
            measure_latent_decode, cache, heads, batch
        )
        for cache, (heads, batch) in product(CACHES, HEADS_AND_BATCHES)
    }
    return latent | experts


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="names or patterns, such as 'mla/*'")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save every figure here")
    options, rows = parser.parse_args(), all_rows()
    for pattern in options.rows:
        if not any(fnmatch(row, pattern) for row in rows):
            parser.error(f"no row matches {pattern!r}; the rows are {', '.join(rows)}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")

    log = ResultLog(options.json)
    log.record({"row": "machine", "summary": torch.cuda.get_device_name()})
    for row, measure in rows.items():
        if any(fnmatch(row, pattern) for pattern in options.rows or ["*"]):
            log.record(attempt(row, measure))
    return log.exit_code()


if __name__ == "__main__":
    sys.exit(main())
