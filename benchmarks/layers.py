"""Time single layers on a GPU, beside torch's kernels: attention, latent attention and experts.

PYTHONPATH=src python benchmarks/layers.py [ROW ...] [--json FILE]
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from rows import Result, ResultLog, attempt
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokenmill.bench.ceilings import measure_ceilings
from tokenmill.checkpoint.reader import RandomReader
from tokenmill.config.settings import Settings
from tokenmill.kernels.attention import paged_attention
from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.attention.work import AttentionPlanner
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


def integers(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int32, order="C")).to(CUDA)


@functools.cache
def read_ceiling() -> float:
    return measure_ceilings(CUDA, []).read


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


def attention_step(
    cache: str, decodes: int, chunk: int, context: int
) -> tuple[Tensor, Callable[[], object]]:
    """Llama-3.1-8B's heads, on a new cache with its pages in no order -> queries, and the run."""
    sequences, lengths = max(decodes, 1), np.full(decodes, context, dtype=np.int32)
    pages = sequences * context // PAGE_SIZE
    keys, values = (normal(pages, 8, PAGE_SIZE, 128).to(CACHES[cache]) for _ in range(2))
    kv = PagedKV(keys, values, torch.randperm(pages, device=CUDA).int().view(sequences, -1))
    planner = AttentionPlanner(32, 8, 128, DTYPE, CACHES[cache], CUDA)
    tables = planner.tables(lengths, [(0, chunk)] if chunk else [])
    work = planner.work(*(integers(each) for each in ([len(t) for t in tables], *tables)))
    rows, positions = ([0] * chunk, range(chunk)) if chunk else (range(decodes), lengths - 1)
    places, query = TokenPlaces(integers(rows), integers(positions)), normal(len(rows), 32, 128)
    return query, functools.partial(paged_attention, query, kv, places, work, Scoring(128**-0.5))


def measure_decode(cache: str, sequences: int, context: int) -> Result:
    time = microseconds([attention_step(cache, sequences, 0, context)[1] for _ in range(RUNS)])
    read = 1e6 * sequences * context * 2 * 8 * 128 * CACHES[cache].itemsize / time
    share = read / read_ceiling()
    summary = f"{time:8.1f} us, {read / 1e12:.2f} TB/s, {share:.1%} of the read ceiling"
    return {"summary": summary, "us": time, "share": share}


def measure_prefill(cache: str, tokens: int) -> Result:
    queries, runs = zip(
        *(attention_step(cache, 0, tokens, tokens) for _ in range(RUNS)), strict=True
    )
    operands = queries[0][None].transpose(1, 2), *normal(2, 1, 8, tokens, 128)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        times = microseconds(runs), microseconds([functools.partial(attend, *operands)] * RUNS)
    ours, peer = (2 * tokens**2 * 32 * 128 / time / 1e6 for time in times)
    summary = f"{times[0]:8.1f} us, {ours:.0f} TFLOP/s; cuDNN, unpaged in bf16, {peer:.0f}"
    return {"summary": summary, "us": times[0], "peer_us": times[1]}


def measure_latent_decode(cache: str, heads: int, sequences: int) -> Result:
    cached, pages = CACHES[cache], sequences * CONTEXT // PAGE_SIZE
    planner = AbsorbedPlanner(
        Widths(heads, 512, 128, 64, 128), DTYPE, cached, CUDA, has_chunks=False
    )
    tables = planner.tables(np.full(sequences, CONTEXT, dtype=np.int32), [])
    shapes = planner.table_shapes(sequences, sequences, 0)
    padded = [
        np.pad(t, ((0, n - len(t)), (0, 0))) for t, (n, _) in zip(tables, shapes, strict=True)
    ]
    work = planner.work(integers([len(each) for each in tables]), *map(integers, padded))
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
    kinds: list[tuple[str, Callable[..., Result], Iterable[tuple[object, ...]]]] = [
        ("decode/{}/{}x{}", measure_decode, product(CACHES, [256], [1024])),
        ("prefill/{}/{}", measure_prefill, product(CACHES, [2048, 8192])),
        ("mla/{}/{}-heads/{}", measure_latent_decode, product(CACHES, [16, 128], [1, 64])),
        ("experts/{}/{}/{}", measure_experts, product(MIXTURES, FORMATS, TOKENS)),
    ]
    return {
        name.format(*case): functools.partial(measure, *case)
        for name, measure, cases in kinds
        for case in cases
    }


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
