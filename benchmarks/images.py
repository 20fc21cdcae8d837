"""Qwen2.5-VL-7B's shape on a GPU: a 720p JPEG and 1,000 tokens in, 120 out, each image different.

    PYTHONPATH=src python benchmarks/images.py [ROW ...] [--json FILE]

Rows may be patterns, such as 'fp8/*'.
"""

from __future__ import annotations

import argparse
import io
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from fnmatch import fnmatch
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from rows import Result, ResultLog, attempt, run_in_process
from torch.profiler import ProfilerActivity, profile

from tokenmill.bench.driver import Run, bench_sampling, draw_requests, run_requests
from tokenmill.bench.figures import elapsed
from tokenmill.bench.workload import RandomImages, RandomWorkload, Request
from tokenmill.engine.frontend import Frontend
from tokenmill.llm import LLM

SHAPES = Path(__file__).parent / "shapes"
FOLDERS = {"fp8": SHAPES / "qwen2.5-vl-7b-fp8", "bf16": SHAPES / "qwen2.5-vl-7b"}
CONCURRENCY, REQUESTS = 16, 160
BASELINE_BATCHES = (16, 64, 80, 96)  # 128 do not fit in 80 GB


def workload(count: int) -> RandomWorkload:
    return RandomWorkload(1000, 120, count, seed=0, images=RandomImages((1280, 720)))


class InSeries(Executor):
    """Decodes and resizes in the engine's own thread, with the device idle."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        torch.cuda.synchronize()
        done: Future[Any] = Future()
        done.set_result(work(*args, **options))
        return done


def run(frontend: Frontend, requests: Sequence[Request], concurrency: int, warmup: int) -> Run:
    sampling = bench_sampling()
    return run_requests(frontend, requests, sampling, concurrency=concurrency, warmup=warmup)


def describe(timed: Run) -> Result:
    each = timed.measurements
    assert not any(m.cached_len for m in each)
    rate = sum(m.output_len for m in each) / elapsed(each)
    first_ms = 1000 * sum(m.first_token - m.submitted for m in each) / len(each)
    decode = sum(m.output_len - 1 for m in each) / sum(m.finished - m.first_token for m in each)
    summary = f"{rate:8,.1f} tok/s; TTFT {first_ms:.1f} ms, then {decode:.1f} tok/s for each"
    return {"summary": summary, "output_tok_s": rate, "ttft_ms": first_ms, "decode_tok_s": decode}


def overlapped(frontend: Frontend, requests: Sequence[Request]) -> Result:
    return describe(run(frontend, requests, CONCURRENCY, CONCURRENCY))


def in_series(frontend: Frontend, requests: Sequence[Request]) -> Result:
    painters, frontend.painters = frontend.painters, InSeries()
    try:
        return overlapped(frontend, requests)
    finally:
        frontend.painters = painters


def alone(frontend: Frontend, requests: Sequence[Request]) -> Result:
    return describe(run(frontend, requests[:5], 1, 1))


def busy(frontend: Frontend, requests: Sequence[Request]) -> Result:
    """The share of the run in which a kernel or a copy ran. Tracing slows the host a little."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        timed = run(frontend, requests, CONCURRENCY, 0)
    events = trace.profiler.kineto_results.events()
    spans = sorted((e.start_ns(), e.end_ns()) for e in events if e.device_type().name == "CUDA")
    total, reached = 0, 0
    for start, stop in spans:
        total += max(0, stop - max(start, reached))
        reached = max(reached, stop)
    share, result = total / 1e9 / elapsed(timed.measurements), describe(timed)
    return result | {"summary": f"{result['summary']}; the GPU is busy {share:.1%}", "busy": share}


MEASURES = {"16-at-once": overlapped, "in-series": in_series, "batch-1": alone, "busy": busy}


def engine_process(model: str, rows: Sequence[str], results: Connection) -> None:
    with LLM(FOLDERS[model], load_format="dummy", skip_tokenizer_init=True) as llm:
        requests = draw_requests(llm._frontend, workload(REQUESTS))
        for row in rows:
            results.send(attempt(row, MEASURES[row.split("/")[1]], llm._frontend, requests))


def baseline_process(_: str, rows: Sequence[str], results: Connection) -> None:
    """In bfloat16: `generate` alone, and with decoding, resizing and uploading the images."""
    import transformers
    import transformers_baseline as baseline

    folder, device = str(FOLDERS["bf16"]), torch.device("cuda")
    auto = transformers.AutoModelForImageTextToText
    model = baseline.load(folder, dtype="bfloat16", device=device, random_weights=True, auto=auto)
    config, processor = model.config, transformers.Qwen2VLImageProcessor.from_pretrained(folder)
    requests = workload(REQUESTS).draw(REQUESTS, config.vision_start_token_id)

    def inputs_of(count: int) -> dict[str, torch.Tensor]:
        images = [Image.open(io.BytesIO(each.images[0])) for each in requests[:count]]
        seen = processor(images, return_tensors="pt")
        tokens = [config.image_token_id] * (len(seen.pixel_values) // count // 4)
        image = [config.vision_start_token_id, *tokens, config.vision_end_token_id]
        ids = torch.tensor([[*image, *each.prompt] for each in requests[:count]])
        inputs = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "mm_token_type_ids": (ids == config.image_token_id).int(),
            "pixel_values": seen.pixel_values.bfloat16(),
            "image_grid_thw": seen.image_grid_thw,
        }
        return {name: each.to(device) for name, each in inputs.items()}

    def measure(count: int) -> Result:
        torch.cuda.empty_cache()
        started, length = time.monotonic(), requests[0].output_len
        inputs, prepared = inputs_of(count), time.monotonic()
        baseline.generate(model, inputs, length)
        rate, whole = (count * length / (time.monotonic() - t) for t in (prepared, started))
        summary = f"{rate:8,.1f} tok/s; {whole:,.1f} from the JPEGs"
        return {"summary": summary, "output_tok_s": rate, "from_files_tok_s": whole}

    baseline.generate(model, inputs_of(2), baseline.WARMUP_TOKENS)
    for row in rows:
        results.send(attempt(row, measure, int(row.rpartition("-")[2])))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", default=["*"])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save every figure here")
    parser.add_argument("--timeout", type=float, default=240, help="seconds to wait for a row")
    options = parser.parse_args()
    jobs = [
        ("fp8", engine_process, [*MEASURES]),
        ("bf16", engine_process, ["16-at-once", "batch-1"]),
        ("transformers", baseline_process, [f"batch-{size}" for size in BASELINE_BATCHES]),
    ]
    known = [f"{model}/{name}" for model, _, names in jobs for name in names]
    wanted = [row for row in known if any(fnmatch(row, pattern) for pattern in options.rows)]
    if not wanted or not torch.cuda.is_available():
        parser.error(f"this needs a GPU, and some of the rows {', '.join(known)}")
    log = ResultLog(options.json)
    log.record({"row": "machine", "summary": torch.cuda.get_device_name()})
    for model, process, _ in jobs:
        if rows := [row for row in wanted if row.startswith(f"{model}/")]:
            run_in_process(process, (model, rows), rows, options.timeout, log.record)
    return log.exit_code()


if __name__ == "__main__":
    sys.exit(main())
