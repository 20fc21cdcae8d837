"""Send requests to a running engine and time each of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from tokenmill.bench.figures import Measurement
from tokenmill.bench.workload import (
    CPU_REQUESTS,
    GPU_REQUESTS,
    RandomWorkload,
    Request,
    with_other_images,
)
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
    draft_tokens: int = 0
    accepted_tokens: int = 0


def bench_sampling(
    temperature: float | None = None, top_p: float | None = None, top_k: int | None = None
) -> SamplingParams:
    """Greedy if nothing is given. Nothing comes from the checkpoint, so that models compare."""
    if temperature is None:
        temperature = 0.0 if top_p is None and top_k is None else 1.0
    return SamplingParams(
        temperature=temperature, top_p=top_p, top_k=top_k, ignore_eos=True, detokenize=False
    ).inherit({})


def draw_requests(frontend: Frontend, workload: RandomWorkload) -> list[Request]:
    """Of ids that the model has, and that do not stand for an image."""
    info, tokenizer, recipe = (
        frontend.info,
        frontend.tokenizer,
        frontend.preparer.recipe,
    )
    marks: set[int] = set()
    for modality in ("image", "video"):
        if recipe and modality in recipe.placeholders:
            marks.update(recipe.mention(modality))
    return workload.draw(
        workload.count or (CPU_REQUESTS if info.device == "cpu" else GPU_REQUESTS),
        min(info.vocab_size, tokenizer.size) if tokenizer else info.vocab_size,
        avoid=marks,
    )


def run_requests(
    frontend: Frontend,
    requests: Sequence[Request],
    sampling: SamplingParams,
    *,
    concurrency: int | None,
    warmup: int,
    streaming: bool = False,
) -> Run:
    """Run the first `warmup` requests, forget them, then time all. No concurrency: all at once.

    Preparing reads only the images' headers: they are decoded after a request's clock has started.
    """
    concurrency = min(concurrency or len(requests), len(requests))
    prepared = [prepare(frontend, request, sampling) for request in requests]
    image_lens = [_image_len(frontend, *pair) for pair in zip(requests, prepared, strict=True)]
    rehearsal = [prepare(frontend, each, sampling) for each in with_other_images(requests[:warmup])]
    _keep_busy(frontend, requests[:warmup], rehearsal, concurrency, streaming, "Warming up")
    frontend.reset_prefix_cache()
    before = frontend.stats()
    outputs = _keep_busy(frontend, requests, prepared, concurrency, streaming, "Measuring")
    after = frontend.stats()
    return Run(
        measurements=list(map(_measurement, outputs, image_lens)),
        concurrency=concurrency,
        preemptions=after.preemptions - before.preemptions,
        draft_tokens=after.draft_tokens - before.draft_tokens,
        accepted_tokens=after.accepted_tokens - before.accepted_tokens,
    )


def prepare(frontend: Frontend, request: Request, sampling: SamplingParams) -> PreparedRequest:
    try:
        prepared = _prepare_as_given(
            frontend, request, replace(sampling, max_tokens=request.output_len)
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


def _prepare_as_given(
    frontend: Frontend, request: Request, params: SamplingParams | None
) -> PreparedRequest:
    if not request.files:
        return frontend.prepare(request.prompt, params)
    if isinstance(request.prompt, str):  # only the chat template knows where images go
        parts: list[dict[str, Any]] = [{"type": "image", "image": each} for each in request.images]
        parts += [{"type": "video", "video": list(frames)} for frames in request.videos]
        return frontend.prepare_chat(request.messages(parts), params)
    visuals = {"image": list(request.images), "video": list(map(list, request.videos))}
    given = {modality: each for modality, each in visuals.items() if each}
    return frontend.prepare({"prompt_token_ids": request.prompt, "multi_modal_data": given}, params)


def _image_len(frontend: Frontend, request: Request, prepared: PreparedRequest) -> int:
    """How much shorter the prompt would be without its images, and the marks around them."""
    if not request.files:
        return 0
    text = request.prompt
    if isinstance(text, str):
        text = frontend.prepare_chat(request.messages([]), None).prompt_token_ids
    return len(prepared.prompt_token_ids) - len(text)


def _keep_busy(
    frontend: Frontend,
    requests: Sequence[Request],
    prepared: Sequence[PreparedRequest],
    concurrency: int,
    streaming: bool,
    title: str,
) -> list[RequestOutput]:
    """A closed loop. The engine's own thread replaces each request that ends, with no hand-over."""
    waiting = deque(range(concurrency, len(requests)))
    submitted: SimpleQueue[tuple[int, RequestHandle] | Exception] = SimpleQueue()

    def submit(indices: Sequence[int]) -> None:
        try:
            batch = [prepared[index] for index in indices]
            handles = frontend.submit(batch, streaming=streaming, on_finish=submit_next)
            for pair in zip(indices, handles, strict=True):
                submitted.put(pair)
        except Exception as error:  # raised below, in the caller's thread
            submitted.put(error)

    def submit_next(_: RequestHandle) -> None:
        with suppress(IndexError):  # a request whose image is broken ends in another thread
            submit([waiting.popleft()])

    outputs = {}
    with tqdm(total=len(requests), desc=title, unit="req", leave=False, disable=None) as progress:
        submit(range(len(requests))[:concurrency])
        for _ in requests:
            if isinstance(pair := submitted.get(), Exception):
                raise pair
            index, handle = pair
            try:
                outputs[index] = handle.result()
            except RequestError as error:  # an image that is broken beyond its header
                waiting.clear()
                raise RequestError(f"{requests[index].origin}: {error}") from None
            progress.update()
    return [outputs[index] for index in range(len(requests))]


def _measurement(output: RequestOutput, image_len: int) -> Measurement:
    metrics = output.metrics
    assert metrics.first_token_time is not None and metrics.finished_time is not None
    return Measurement(
        input_len=len(output.prompt_token_ids),
        output_len=len(output.outputs[0].token_ids),
        cached_len=output.num_cached_tokens,
        submitted=metrics.arrival_time,
        first_token=metrics.first_token_time,
        finished=metrics.finished_time,
        image_len=image_len,
        acceptance_length=metrics.acceptance_length,
    )
