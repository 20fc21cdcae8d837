"""`tokenmill generate`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenmill.cli.answers import describe_speed, load, stream_answer
from tokenmill.cli.batch import Batch
from tokenmill.cli.flags import ModelArgument
from tokenmill.cli.image_parts import with_images, with_sources
from tokenmill.cli.images import image_flag, load_images
from tokenmill.cli.options import with_sampling, with_settings
from tokenmill.cli.prompts import (
    STANDARD_STREAM,
    InputFormat,
    Prompt,
    read_one_prompt,
    read_prompts,
)
from tokenmill.cli.results import open_results
from tokenmill.cli.terminal import show, tell
from tokenmill.cli.torchrun import take_place_among_ranks
from tokenmill.config.sampling import SamplingParams
from tokenmill.errors import SettingsError
from tokenmill.text.chat import choose_template

if TYPE_CHECKING:
    from PIL.Image import Image

    from tokenmill.engine.frontend import Frontend
    from tokenmill.engine.prompts import PreparedRequest


@with_settings
@with_sampling(defaults={"max_tokens": 512})
def generate(
    model: ModelArgument,
    prompt: Annotated[
        str | None, typer.Argument(help="The text to continue. Left out, it is read from a pipe.")
    ] = None,
    *,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send each text as a user's message in a chat.")
    ] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message. Implies --chat.")
    ] = None,
    image: Annotated[list[str] | None, image_flag("shown with every prompt, in a chat")] = None,
    input: Annotated[
        str | None, typer.Option(metavar="FILE", help="One prompt a line, as text or JSONL.")
    ] = None,
    input_format: Annotated[
        InputFormat, typer.Option(help="auto goes by the file's name and first line.")
    ] = InputFormat.AUTO,
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write results as JSONL; - is stdout.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Answer only what --output does not hold yet.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an --output that is not empty.")
    ] = False,
    sampling: SamplingParams,
    settings: dict[str, Any],
) -> None:
    """Answer one prompt, streamed, or a file of prompts."""
    if prompt is not None and input is not None:
        raise SettingsError("give a prompt or --input, not both")
    if resume and overwrite:
        raise SettingsError("give --resume or --overwrite, not both")
    if (resume or overwrite) and output in (None, STANDARD_STREAM):
        raise SettingsError("--resume and --overwrite need --output FILE")
    take_place_among_ranks(settings)
    images = load_images(image or [], settings)
    prepare = partial(_prepare, chat=chat or system is not None, system=system, shared=images)

    if input is None and output is None:
        _check_text_is_enough(sampling)
        only = read_one_prompt(prompt, sampling)
        with load(model, settings) as llm:
            _stream(llm._frontend, prepare(llm._frontend, only), sampling)
        return

    if input is None:
        source = STANDARD_STREAM if prompt in (None, STANDARD_STREAM) else None
        prompts, problems = [read_one_prompt(prompt, sampling)], list[str]()
    else:
        source = input
        prompts, problems = read_prompts(input, input_format, sampling)
    with open_results(
        STANDARD_STREAM if output is None else output,
        source,
        prompts,
        image or [],
        overwrite=overwrite,
        resume=resume,
    ) as (writer, answered):
        batch = Batch(writer)
        for problem in problems:
            batch.skip(problem)
        unanswered = [each for each in prompts if each.index not in answered]
        if remaining := batch.with_their_images(unanswered):
            with load(model, settings) as llm:
                batch.run(llm._frontend, remaining, partial(prepare, llm._frontend))
        elif not unanswered:
            tell(f"{output} already holds all {len(answered)} results")
    if batch.skipped:
        raise typer.Exit(1)


def _check_text_is_enough(params: SamplingParams) -> None:
    if params.logprobs is not None or params.prompt_logprobs is not None or not params.detokenize:
        raise SettingsError(
            "log-probabilities and token ids are written as JSONL: "
            "add --output FILE, or --output - for stdout"
        )


def _prepare(
    frontend: Frontend, prompt: Prompt, *, chat: bool, system: str | None, shared: Sequence[Image]
) -> PreparedRequest:
    images = [*shared, *map(prompt.locate, prompt.images)]
    if prompt.field == "messages":
        messages = with_sources(prompt.content, prompt.locate)
    elif prompt.field == "prompt" and (chat or (images and _is_question(frontend, prompt.content))):
        messages = [{"role": "user", "content": prompt.content}]
    else:
        attached = {"multi_modal_data": {"image": images}} if images else {}
        return frontend.prepare({prompt.field: prompt.content, **attached}, prompt.params)
    messages = with_images(messages, images)
    has_system = isinstance(messages[0], dict) and messages[0].get("role") == "system"
    if system is not None and not has_system:
        messages = [{"role": "system", "content": system}, *messages]
    return frontend.prepare_chat(messages, prompt.params)


def _is_question(frontend: Frontend, text: str) -> bool:
    """Text beside an image is meant for a chat, unless it shows where the image goes."""
    recipe, tokenizer = frontend.preparer.recipe, frontend.tokenizer
    if not (recipe and tokenizer and choose_template(tokenizer.hf, None, with_tools=False)):
        return False
    return tokenizer.decode([recipe.placeholders["image"]], skip_special_tokens=False) not in text


def _stream(frontend: Frontend, request: PreparedRequest, params: SamplingParams) -> None:
    [handle] = frontend.submit([request], streaming=True)
    result = stream_answer(handle, [])
    for choice in result.outputs[1:]:
        show(f"\n--- answer {choice.index + 1} ---\n{choice.text}\n")
    tell(describe_speed(result, params.max_tokens))
