"""The server's own settings. They share flags and the YAML file with the engine's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.config.declare import option, options_of, unknown_key, validated
from tokenmill.config.kinds import Integer, Number, Several, Size, Switch, Table, Text
from tokenmill.config.translation import NoEffect, Only, Opposite, Rule, Same
from tokenmill.errors import SettingsError

API_KEY_VARIABLES = ("TOKENMILL_API_KEY", "VLLM_API_KEY")

_server = partial(option, group="Server")


@validated(SettingsError, lambda name: unknown_key("setting", name, options_of(ServerSettings)))
@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: str | None = _server(None, Text(), "The model, unless it is the first argument.")
    host: str = _server("127.0.0.1", Text(), "The address to listen on; 0.0.0.0 is every one.")
    port: int = _server(8000, Integer(0, 65535), "The port to listen on; 0 takes a free one.")
    api_key: Sequence[str] = _server(
        (),
        Several(Text(), 1024, "keys"),
        f"A key that every route but /health needs. Unset: {' or '.join(API_KEY_VARIABLES)}.",
    )
    served_model_name: Sequence[str] = _server(
        (),
        Several(Text(), 64, "names"),
        "The model's name in requests. The first is used in replies and metrics.",
    )
    chat_template: str | None = _server(
        None, Text(2**20), "A Jinja file, or its text, to use instead of the model's template."
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = _server(
        None, Table(), "Variables for the chat template. A request's own beat them."
    )
    trust_request_chat_template: bool = _server(
        False, Switch(), "Let requests bring a chat template, which is a program."
    )
    tool_call_parser: str | None = _server(
        None, Text(), "The format of tool calls. Unset: told from the chat template."
    )
    reasoning_parser: str | None = _server(
        None, Text(), "The format of reasoning. Unset: told from the chat template."
    )
    max_body_size: int = _server(32 * 2**20, Size(1024), "Most bytes in a request's body.")
    max_queued_requests: int = _server(
        8192,
        Size(0),
        "Most sequences to hold beyond max_num_seqs. Further requests get status 429.",
    )
    client_timeout: float = _server(
        60,
        Number(1, 86_400),
        "Seconds for which a client may stop sending its request, or reading the reply.",
    )
    shutdown_timeout: float = _server(
        25, Number(0, 86_400), "Seconds that open requests get to finish after SIGTERM or Ctrl-C."
    )
    allowed_origins: Sequence[str] = _server(
        (), Several(Text(), 1024, "origins"), "A web origin whose pages may call the server, or *."
    )
    root_path: str | None = _server(None, Text(), "The prefix that a proxy strips from paths.")
    ssl_certfile: str | None = _server(None, Text(), "A PEM certificate, to serve HTTPS.")
    ssl_keyfile: str | None = _server(None, Text(), "Its private key, if in another file.")
    access_log: bool = _server(
        False, Switch(), "Log each request's client, method, URL and status."
    )

    def __post_init__(self) -> None:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise SettingsError("ssl_keyfile needs ssl_certfile")


SERVER_SPELLINGS: Mapping[str, Rule] = {
    "tool_parser": Same("tool_call_parser"),
    "enable_log_requests": Same("access_log"),
    "disable_log_requests": Opposite("access_log"),
    "disable_uvicorn_access_log": Opposite("access_log"),
    "enable_auto_tool_choice": NoEffect("tool calls are always recognised", switch=True),
    "enable_prompt_tokens_details": NoEffect("usage always has cached tokens", switch=True),
    "scheduling_policy": NoEffect("a request's priority is always honoured"),
    "chat_template_content_format": NoEffect("text parts are always joined"),
    "max_log_len": NoEffect("prompts are never logged"),
    "max_logprobs": NoEffect("the limit is 20"),
    "enable_request_id_headers": NoEffect("a request's id is in its reply's body", switch=True),
    "disable_fastapi_docs": NoEffect("there is no /docs page", switch=True),
    "response_role": Only(("assistant",), "replies are the assistant's"),
    "allow_credentials": Only((False,), "the key is a header, and there are no cookies"),
    "return_tokens_as_token_ids": Only((False,), "set that field in each request"),
    "ssl_ca_certs": Only((), "clients' certificates are not checked"),
    "uvicorn_log_level": NoEffect("start-up, warnings and errors are always logged"),
    "log_level": NoEffect("start-up, warnings and errors are always logged"),
}
