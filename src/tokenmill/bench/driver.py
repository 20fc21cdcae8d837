"""Send requests to a running engine and time each of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import TYPE_CHECKING

from tqdm import tqdm

from tokenmill.bench.figures import Measurement
from tokenmill.bench.workload import Request
from tokenmill.config.sampling import SamplingParams
from tokenmill.errors import RequestError

if TYPE_CHECKING:
    from tokenmill.engine.frontend import Frontend
    from tokenmill.engine.handle import RequestHandle
    from tokenmill.engine.prompts import PreparedRequest
    from tokenmill.outputs import RequestOutput


@dataclass(frozen=True)
class Run:
    measurements: list[Measurement]
    concurrency: int  # the most requests that were ever open
    preemptions: int


def bench_sampling(
    temperature: float | None = None, top_p: float | None = None, top_k: int | None = None
) -> SamplingParams:
    """Greedy if nothing is given. Nothing comes from the checkpoint, so that models compare."""
    if temperature is None:
        temperature = 0.0 if top_p is None and top_k is None else 1.0
    return SamplingParams(
        temperature=temperature, top_p=top_p, top_k=top_k, ignore_eos=True, detokenize=False
    ).inherit({})


def run_requests(
    frontend: Frontend,
    requests: Sequence[Request],
    sampling: SamplingParams,
    *,
    concurrency: int | None,
    warmup: int,
    streaming: bool = False,
) -> Run:
    """Run the first `warmup` requests, forget them, then time all. No concurrency: all at once."""
    concurrency = min(concurrency or len(requests), len(requests))
    prepared = [_prepare(frontend, request, sampling) for request in requests]
    _keep_busy(frontend, prepared[:warmup], concurrency, streaming, "Warming up")
    frontend.reset_prefix_cache()
    preemptions = frontend.stats().preemptions
    outputs = _keep_busy(frontend, prepared, concurrency, streaming, "Measuring")
    return Run(
        measurements=[_measurement(output) for output in outputs],
        concurrency=concurrency,
        preemptions=frontend.stats().preemptions - preemptions,
    )


def _prepare(frontend: Frontend, request: Request, sampling: SamplingParams) -> PreparedRequest:
    try:
        prepared = frontend.prepare(
            request.prompt, replace(sampling, max_tokens=request.output_len)
        )
    except RequestError as error:
        raise RequestError(f"{request.origin}: {error}") from None
    # The engine would end such a request early, and the figures would describe another workload.
    input_len, limit = len(prepared.prompt_token_ids), frontend.info.max_model_len
    if input_len + request.output_len > limit:
        raise RequestError(
            f"{request.origin}: {input_len} input and {request.output_len} output tokens "
            f"do not fit in max_model_len, which is {limit}"
        )
    return prepared


def _keep_busy(
    frontend: Frontend,
    requests: list[PreparedRequest],
    concurrency: int,
    streaming: bool,
    title: str,
) -> list[RequestOutput]:
    """A closed loop. The engine's own thread replaces each request that ends, with no hand-over."""
    waiting = deque(requests[concurrency:])
    submitted: SimpleQueue[RequestHandle | Exception] = SimpleQueue()

    def submit(batch: list[PreparedRequest]) -> None:
        try:
            for handle in frontend.submit(batch, streaming=streaming, on_finish=submit_next):
                submitted.put(handle)
        except Exception as error:  # raised below, in the caller's thread
            submitted.put(error)

    def submit_next(_: RequestHandle) -> None:
        if waiting:
            submit([waiting.popleft()])

    outputs = []
    with tqdm(total=len(requests), desc=title, unit="req", leave=False, disable=None) as progress:
        submit(requests[:concurrency])
        for _ in requests:
            handle = submitted.get()
            if isinstance(handle, Exception):
                raise handle
            outputs.append(handle.result())
            progress.update()
    return outputs


def _measurement(output: RequestOutput) -> Measurement:
    metrics = output.metrics
    assert metrics.first_token_time is not None and metrics.finished_time is not None
    return Measurement(
        input_len=len(output.prompt_token_ids),
        output_len=len(output.outputs[0].token_ids),
        cached_len=output.num_cached_tokens,
        submitted=metrics.arrival_time,
        first_token=metrics.first_token_time,
        finished=metrics.finished_time,
    )
