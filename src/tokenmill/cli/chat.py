"""`tokenmill chat`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenmill.cli.answers import describe_speed, load, stream_answer
from tokenmill.cli.flags import ModelArgument
from tokenmill.cli.image_parts import with_images
from tokenmill.cli.images import image_flag, load_images, unquoted
from tokenmill.cli.options import with_sampling, with_settings
from tokenmill.cli.prompts import read_standard_input
from tokenmill.cli.terminal import tell
from tokenmill.cli.torchrun import take_place_among_ranks
from tokenmill.config.sampling import SamplingParams
from tokenmill.errors import RequestError, SettingsError

if TYPE_CHECKING:
    from PIL.Image import Image

    from tokenmill.engine.frontend import Frontend
    from tokenmill.engine.prompts import PreparedRequest

Message = dict[str, Any]


@with_settings
@with_sampling(
    defaults={"max_tokens": 1024},
    without=("n", "logprobs", "prompt_logprobs", "detokenize", "truncate_prompt_tokens"),
)
def chat(
    model: ModelArgument,
    *,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    image: Annotated[list[str] | None, image_flag("sent with the first message")] = None,
    sampling: SamplingParams,
    settings: dict[str, Any],
) -> None:
    """Talk with a model. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.

    /image FILE attaches an image, by its path or URL, to the next message.
    """
    if settings.get("skip_tokenizer_init"):
        raise SettingsError("chat needs a tokenizer; leave out skip_tokenizer_init")
    take_place_among_ranks(settings)
    first_images = load_images(image or [], settings)
    interactive = sys.stdin.isatty()
    piped = [] if interactive else _piped_lines()
    all_answered = True
    with load(model, settings) as llm:
        conversation = Conversation(llm._frontend, sampling, system)
        conversation.attach(first_images)
        sees = llm._frontend.preparer.recipe is not None
        for text in _typed_lines(sees=sees) if interactive else piped:
            if text == "/exit":
                break
            if text == "/clear":
                conversation.clear()
            elif text:
                try:
                    _take_turn(conversation, text, settings)
                except RequestError as error:
                    tell(f"error: {error}")
                    all_answered = False
                except KeyboardInterrupt:
                    if not interactive:
                        raise
        if conversation.attached and not interactive:
            tell("error: no message followed the last image")
            all_answered = False
    if not (interactive or all_answered):
        raise typer.Exit(1)


def _take_turn(conversation: Conversation, text: str, settings: dict[str, Any]) -> None:
    command, *name = text.split(maxsplit=1)
    if command != "/image":
        conversation.say(text)
        return
    if not name:
        raise RequestError("/image needs a file or a URL, as in /image photo.jpg")
    [image] = load_images([unquoted(name[0])], settings)
    conversation.attach([image])
    tell(f"(an image of {image.width}x{image.height} goes with your next message)")


class Conversation:
    def __init__(self, frontend: Frontend, params: SamplingParams, system: str | None) -> None:
        self._frontend = frontend
        self._params = params
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []
        self.attached: list[Image] = []  # for the next message
        # A model with no chat template should fail before anyone types a message for it.
        self._prepare(_message("Hello", []))

    def clear(self) -> None:
        self._turns, self.attached = [], []

    def attach(self, images: Sequence[Image]) -> None:
        """Those that the model cannot take are refused now, and so cost no message."""
        self._prepare(_message("?", [*self.attached, *images]))
        self.attached += images

    def say(self, text: str) -> None:
        """Stream the reply. A message that gets none leaves history and images as they were."""
        turns = self._latest_that_fit(self._turns + _message(text, self.attached))
        request = self._prepare(turns)
        if forgotten := len(self._turns) + 1 - len(turns):
            has_images = any(isinstance(each["content"], list) for each in self._turns)
            reason = "is full" + ", or has too many images" * has_images
            tell(f"(the context {reason}: forgetting the {forgotten} oldest messages)")
        [handle] = self._frontend.submit([request], streaming=True)
        shown: list[str] = []
        try:
            result = stream_answer(handle, shown)
        finally:
            if shown:
                self._turns = [*turns, {"role": "assistant", "content": "".join(shown)}]
                self.attached = []
        tell(f"({describe_speed(result, self._params.max_tokens)})")

    def _latest_that_fit(self, turns: list[Message]) -> list[Message]:
        """Drop whole exchanges, oldest first, until there is room for a reply."""
        context = self._frontend.info.max_model_len
        room = min(self._params.max_tokens or context, max(context // 4, 1))
        while len(turns) > 1:
            with suppress(RequestError):  # too long, or with too many images
                if len(self._prepare(turns).prompt_token_ids) + room <= context:
                    break
            turns = turns[2:]
        return turns

    def _prepare(self, turns: list[Message]) -> PreparedRequest:
        return self._frontend.prepare_chat(self._system + turns, self._params)


def _message(text: str, images: Sequence[Image]) -> list[Message]:
    return with_images([{"role": "user", "content": text}], images)


def _typed_lines(*, sees: bool) -> Iterator[str]:
    with suppress(ImportError):
        importlib.import_module("readline")  # gives input() editing and the up arrow
    tell("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.")
    if sees:
        tell("/image FILE attaches an image to your next message.")
    while True:
        try:
            yield input(">>> ").strip()
        except KeyboardInterrupt:
            tell("\n(Ctrl-D leaves)")
        except UnicodeDecodeError:
            tell(f"error: that line is not valid {sys.stdin.encoding}")
        except EOFError:
            tell("")
            return


def _piped_lines() -> list[str]:
    return [line.strip() for line in read_standard_input().split("\n")]
