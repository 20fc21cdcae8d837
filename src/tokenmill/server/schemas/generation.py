"""The fields that chats and completions share, and what they mean as `SamplingParams`."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from tokenmill.config.declare import options_of
from tokenmill.config.kinds import Integer, Number
from tokenmill.config.sampling import MAX_LOGIT_BIAS, SamplingParams
from tokenmill.config.structured import StructuredOutputsParams
from tokenmill.server.errors import ApiError
from tokenmill.server.limits import MAX_N
from tokenmill.server.schemas.base import Body, Items, TokenId, expecting

# Fields of OpenAI's, vLLM's or TensorRT-LLM's that would be wrong to ignore when they are set.
UNSUPPORTED = {
    "audio": "the model writes only text",
    "store": "completions are not stored",
    "web_search_options": "there is no web search",
    "use_beam_search": "there is no beam search",
    "logits_processors": "use logit_bias, bad_words or structured_outputs",
    "prompt_embeds": "a prompt is text or token ids",
    "mm_processor_kwargs": "images go in a chat's messages",
    "multi_modal_data": "images go in a chat's messages, as image_url parts",
    "lora_request": "LoRA adapters are not loaded",
    "kv_transfer_params": "prefill and decode are not split between servers",
    "disaggregated_params": "prefill and decode are not split between servers",
    "return_context_logits": "use prompt_logprobs",
    "top_p_min": "top_p does not decay",
    "guided_whitespace_pattern": "the whitespace of JSON is fixed",
}


def _sampling(name: str, **overrides: Any) -> Any:
    """A field that means what it does in `SamplingParams`, with the bounds declared there."""
    option = options_of(SamplingParams)[name]
    facts: dict[str, Any] = {"default": option.default, "description": option.help}
    if isinstance(option.kind, Integer | Number):
        facts |= {"ge": option.kind.low, "le": option.kind.high}
    return Field(**facts | overrides)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(Body):
    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    # TensorRT-LLM's kinds.
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None
    structures: Items[dict[str, Any]] | None = None
    triggers: Items[str] | None = None

    def as_structure(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        schema = self.json_schema.json_schema if self.json_schema else self.bare_schema
        tags = self.structures and {"structures": self.structures, "triggers": self.triggers}
        kind, value, field = {
            "json_object": ("json_object", True, ""),
            "json_schema": ("json", schema, "json_schema"),
            "json": ("json", schema, "schema"),
            "regex": ("regex", self.regex, "regex"),
            "ebnf": ("grammar", self.ebnf, "ebnf"),
            "structural_tag": ("structural_tag", tags, "structures"),
        }[self.type]
        if value is None:
            raise ApiError(
                400, f"a response_format of type {self.type} needs {field}", param="response_format"
            )
        return {kind: value}


JsonObject = Annotated[dict[str, Any] | str, expecting("a JSON object, or its text")]


class GenerationFields(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    n: int = _sampling("n", le=MAX_N)
    temperature: float | None = _sampling("temperature")
    top_p: float | None = _sampling("top_p")
    presence_penalty: float = _sampling("presence_penalty")
    frequency_penalty: float = _sampling("frequency_penalty")
    logit_bias: dict[str, Any] | None = _sampling("logit_bias", max_length=MAX_LOGIT_BIAS)
    seed: int | None = _sampling("seed", ge=-(2**63), le=2**64 - 1)
    stop: Annotated[str | Items[str], expecting("a string or a list of strings")] = Field([])
    response_format: ResponseFormat | None = None

    top_k: int | None = _sampling("top_k")
    min_p: float | None = _sampling("min_p")
    repetition_penalty: float | None = _sampling("repetition_penalty")
    min_tokens: int = _sampling("min_tokens")
    ignore_eos: bool = _sampling("ignore_eos")
    stop_token_ids: Items[TokenId] = _sampling("stop_token_ids")
    include_stop_str_in_output: bool = _sampling("include_stop_str_in_output")
    skip_special_tokens: bool = _sampling("skip_special_tokens")
    detokenize: bool = _sampling("detokenize")
    truncate_prompt_tokens: int | None = _sampling("truncate_prompt_tokens", ge=-1)
    prompt_logprobs: int | None = _sampling("prompt_logprobs")
    allowed_token_ids: Items[TokenId] | None = _sampling("allowed_token_ids", default=None)
    bad_words: Items[str] = _sampling("bad_words")
    structured_outputs: dict[str, Any] = _sampling("structured_outputs", default={})
    guided_json: JsonObject | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    priority: int = Field(0, ge=-(2**31), lt=2**31, description="Lower goes first.")
    cache_salt: str | None = Field(
        None, min_length=1, description="Only requests with equal salts share cached prefixes."
    )
    request_id: str | None = Field(None, max_length=256, description="Ends the reply's id.")
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name, why in UNSUPPORTED.items():
            if given.get(name) is None or name in cls.model_fields:
                continue
            # An empty web_search_options asks for a search with the default options.
            if given[name] or name == "web_search_options":
                raise ApiError(400, f"{name} is not supported: {why}", param=name)
        return given

    @property
    def may_compile(self) -> bool:
        return not self.model_fields_set.isdisjoint(_STRUCTURE_FIELDS)

    def structure(self) -> StructuredOutputsParams | None:
        """Whichever way of asking for one was used."""
        spellings = [
            self.response_format.as_structure() if self.response_format else {},
            self.structured_outputs,
            {"json": self.guided_json, "regex": self.guided_regex},
            {"choice": self.guided_choice, "grammar": self.guided_grammar},
        ]
        asked = [
            (kind, value)
            for spelling in spellings
            for kind, value in spelling.items()
            if value is not None and value is not False
        ]
        if unfit := dict(asked).keys() & {"disable_any_whitespace", "whitespace_pattern"}:
            raise ApiError(400, f"{min(unfit)} is not supported: the whitespace of JSON is fixed")
        if len(dict(asked)) < len(asked):
            raise ApiError(400, "the answer's structure is given twice; keep one")
        return StructuredOutputsParams(**dict(asked)) if asked else None

    def sampling_params(self, max_model_len: int, **own: Any) -> SamplingParams:
        """`own` has the parameters that chats and completions spell differently."""
        if self.allowed_token_ids == []:
            raise ApiError(400, "allowed_token_ids is empty", param="allowed_token_ids")
        given = {name: getattr(self, name) for name in self.model_fields_set & _SHARED}
        if self.top_p == 0:  # OpenAI allows it, and means the likeliest token
            given["top_p"] = math.ulp(0)
        if self.seed not in (None, -1):
            given["seed"] %= 2**63
        if self.stop == "":
            del given["stop"]
        if self.truncate_prompt_tokens == -1:  # as many as leave room for the answer
            given["truncate_prompt_tokens"] = max(max_model_len - (own["max_tokens"] or 1), 1)
        return SamplingParams(**given | own)


_STRUCTURE_FIELDS = {"response_format", "structured_outputs"} | {
    name for name in GenerationFields.model_fields if name.startswith("guided_")
}
_SHARED = GenerationFields.model_fields.keys() & options_of(SamplingParams).keys()
