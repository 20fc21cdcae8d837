"""The text side of the served model: its names, tokenizer and chat template."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.config.sampling import SamplingParams
from tokenmill.config.serving import ServerSettings
from tokenmill.engine.prompts import PreparedRequest, Preparer, Prompt
from tokenmill.engine.visuals.sketch import Draft, Sketcher
from tokenmill.errors import RequestError
from tokenmill.server.errors import ApiError
from tokenmill.server.limits import MAX_PROMPT_LOGPROBS, MAX_TOKENIZED_CHARACTERS
from tokenmill.server.schemas.chat import Conversation
from tokenmill.server.schemas.generation import GenerationFields
from tokenmill.text.decoding import TokenBytes
from tokenmill.text.replies import Dialect
from tokenmill.text.tokenizer import Tokenizer

_NO_TOKENIZER = "this needs a tokenizer, but the server runs with skip_tokenizer_init"


class Rendered(NamedTuple):
    draft: Draft
    dialect: Dialect


class ModelText:
    """All that can be loaded and checked while the weights load. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer | None, settings: ServerSettings) -> None:
        self.optional_tokenizer = tokenizer
        self.token_bytes = TokenBytes(tokenizer) if tokenizer else None
        self._settings = settings
        self.dialect = self._dialect_of(settings.chat_template) if tokenizer else None

    @property
    def tokenizer(self) -> Tokenizer:
        if self.optional_tokenizer is None:
            raise RequestError(_NO_TOKENIZER)
        return self.optional_tokenizer

    def render(self, chat: Conversation, sketcher: Sketcher) -> Rendered:
        if self.dialect is None:
            raise RequestError(_NO_TOKENIZER)
        if chat.chat_template and not self._settings.trust_request_chat_template:
            raise ApiError(
                400,
                "a chat template in a request needs a server with --trust-request-chat-template",
                param="chat_template",
            )
        dialect = self._dialect_of(chat.chat_template) if chat.chat_template else self.dialect
        defaults: dict[str, Any] = dict(self._settings.default_chat_template_kwargs or {})
        messages = [message.model_dump(exclude_none=True) for message in chat.messages]
        render = partial(
            dialect.render,
            tools=[tool.model_dump(exclude_none=True) for tool in chat.all_tools],
            documents=chat.documents,
            add_generation_prompt=chat.opens_a_turn,
            continue_final_message=chat.continue_final_message,
            chat_template_kwargs=defaults | chat.template_variables(),
        )
        return Rendered(sketcher.read_chat(messages, chat.mm_processor_kwargs, render), dialect)

    def _dialect_of(self, template: str | None) -> Dialect:
        return Dialect(
            self.tokenizer,
            chat_template=template,
            tool_format=self._settings.tool_call_parser,
            reasoning=self._settings.reasoning_parser,
        )


class ServedModel:
    """Safe to share between threads."""

    def __init__(
        self, source: str, names: Sequence[str], text: ModelText, preparer: Preparer
    ) -> None:
        self.source = source
        self.names = list(names) or [source]
        self.text = text
        self.max_model_len = preparer.max_model_len
        self.sketcher = preparer.sketcher
        self._preparer = preparer
        # TensorRT-LLM calls a folder by its last part.
        self._accepted = {None, "", *(names or (source, Path(source).name))}

    def check_name(self, name: str | None) -> None:
        if name not in self._accepted:
            raise ApiError(
                404,
                f"the model {str(name)[:200]!r} is not served here; {self.names[0]!r} is",
                param="model",
                code="model_not_found",
            )

    def prepare(
        self,
        prompts: Sequence[Prompt | Draft],
        params: SamplingParams,
        fields: GenerationFields,
        *,
        add_special_tokens: bool,
        shown_tokens: frozenset[int] = frozenset(),
    ) -> list[PreparedRequest]:
        # One prompt that must fit the context is refused from its beginning alone.
        if len(prompts) > 1 or params.truncate_prompt_tokens:
            texts = (each.text if isinstance(each, Draft) else each for each in prompts)
            check_tokenizable([text for text in texts if isinstance(text, str)])
        salt = hashlib.sha256(fields.cache_salt.encode()).digest() if fields.cache_salt else b""
        prepared = self._preparer.prepare(
            prompts, [params] * len(prompts), add_special_tokens=add_special_tokens
        )
        if params.prompt_logprobs is not None:
            scored = sum(len(each.prompt_token_ids) for each in prepared)
            if (count := scored * (1 + params.prompt_logprobs) * fields.n) > MAX_PROMPT_LOGPROBS:
                raise RequestError(
                    f"the reply would have {count} log-probabilities for prompts; "
                    f"the limit is {MAX_PROMPT_LOGPROBS}"
                )
        return [
            replace(each, priority=fields.priority, cache_salt=salt, shown_tokens=shown_tokens)
            for each in prepared
        ]


def check_tokenizable(texts: Sequence[str]) -> None:
    if (length := sum(map(len, texts))) > MAX_TOKENIZED_CHARACTERS:
        raise RequestError(
            f"the request has {length} characters to tokenize; "
            f"the limit is {MAX_TOKENIZED_CHARACTERS}"
        )
