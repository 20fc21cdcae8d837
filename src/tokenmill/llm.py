"""The Python interface."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

from tokenmill.config.sampling import SamplingParams
from tokenmill.config.settings import resolve_settings
from tokenmill.engine.batch import run_batch
from tokenmill.engine.handle import RequestHandle
from tokenmill.engine.prompts import Prompt, as_prompt_list
from tokenmill.engine.visuals.attachments import frames_of
from tokenmill.errors import ModelError, RequestError, SettingsError
from tokenmill.outputs import RequestOutput
from tokenmill.runner.timing import PhaseTimer
from tokenmill.text.chat import Message

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Conversation = Sequence[Message]


class LLM:
    """A loaded model. Its methods may be called from several threads, whose requests share steps.

    `model` is a folder, the name of a Hugging Face repository, or a transformers model, which
    ModelOpt may have quantized. `settings` take vLLM's spellings or TensorRT-LLM's.
    """

    def __init__(self, model: "str | os.PathLike[str] | PreTrainedModel", **settings: Any) -> None:
        timer = PhaseTimer()
        source, resolved = _as_source(model), resolve_settings(settings)
        if resolved.tensor_parallel_size == 1:
            # torch takes seconds to import, so the settings are checked first.
            from tokenmill.engine.startup import start

            timer.mark("imports")
            self._frontend = start(source, resolved, timer)
        elif isinstance(source, str):
            from tokenmill.engine.process.client import start as start_ranks

            timer.mark("imports")
            self._frontend = start_ranks(source, resolved, timer)
        else:
            raise SettingsError(
                "tensor_parallel_size must be 1 for a model in memory, as each rank is a process "
                "of its own: save the model, with ModelOpt's state if it has one, and pass the "
                "folder"
            )

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Completes one prompt or many, and returns a result for each, in order.

        A prompt is a string, a list of token ids, or a mapping with `prompt` or
        `prompt_token_ids`, and perhaps `multi_modal_data` and `mm_processor_kwargs`. If any is
        invalid, none is run.
        """
        batch = as_prompt_list(prompts)
        requests = self._frontend.preparer.prepare(batch, _one_each(sampling_params, len(batch)))
        return run_batch(self._frontend, requests, show_progress=use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them, through the chat template."""
        conversations = _as_conversation_list(messages)
        requests = self._frontend.preparer.prepare_chats(
            conversations,
            _one_each(sampling_params, len(conversations)),
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        return run_batch(self._frontend, requests, show_progress=use_tqdm)

    def generate_async(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
    ) -> RequestHandle:
        """Starts one request, waiting only to fetch URLs. Keep this LLM until the request ends."""
        request = self._frontend.prepare(prompt, sampling_params)
        for frame in frames_of(request.sketch.attachments if request.sketch else ()):
            frame.detach(self._frontend.preparer.sketcher.rules)
        return self._frontend.submit([request], streaming=streaming)[0]

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer; None under `skip_tokenizer_init`."""
        return self._frontend.tokenizer.hf if self._frontend.tokenizer else None

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def reset_prefix_cache(self) -> None:
        """Makes later requests compute their prompts afresh."""
        self._frontend.reset_prefix_cache()

    def shutdown(self) -> None:
        """Frees the model and its cache. Requests that are still open raise EngineError."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _as_source(model: Any) -> "str | PreTrainedModel":
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    modeling = sys.modules.get("transformers.modeling_utils")  # whoever has a model has imported it
    if modeling is None or not isinstance(model, modeling.PreTrainedModel):
        raise ModelError(
            f"model must be a name or a path, or a transformers model, not {type(model).__name__}"
        )
    return cast("PreTrainedModel", model)


def _one_each(params: Any, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, list | tuple):
        return [params] * count
    if len(params) != count:
        raise RequestError(f"got {len(params)} sampling_params for {count} prompts")
    return params


def _as_conversation_list(messages: Any) -> Sequence[Conversation]:
    many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    return list(messages) if many else [messages]
