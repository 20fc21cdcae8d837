"""`tokenmill serve`: an OpenAI-compatible server."""

import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer

from tokenmill.cli.flags import MODEL_HELP
from tokenmill.cli.options import with_server_settings
from tokenmill.cli.terminal import set_up_logging, show_log_of
from tokenmill.cli.torchrun import take_place_among_ranks
from tokenmill.config.declare import options_of
from tokenmill.config.files import expand_home, read_text
from tokenmill.config.serving import API_KEY_VARIABLES, ServerSettings
from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError

_EXIT_WAIT_S = 1.5
_LIST_FLAGS = ("--api-key", "--served-model-name")


@with_server_settings
def serve(
    source: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    if os.name != "posix":
        raise SettingsError("the server runs on Linux and macOS; on Windows, use WSL")
    take_place_among_ranks(settings)
    own = {name: settings.pop(name) for name in options_of(ServerSettings) if name in settings}
    if own.get("api_key") == ():  # as a failed substitution leaves it
        raise SettingsError("api_key is empty; leave it out to serve without a key")
    server = _complete(ServerSettings(**own))
    if (model := source or server.model) is None:
        raise SettingsError("name a model: tokenmill serve MODEL")
    engine = Settings(**settings)
    set_up_logging(verbose=True)
    show_log_of("uvicorn.error", logging.WARNING)
    show_log_of("uvicorn.access", logging.INFO)

    from tokenmill.server.run import serve as run_server  # takes a second

    exit_code = 1
    try:
        run_server(model, engine, server)
        exit_code = 0
    finally:
        # Python would wait for any worker thread that is still tokenizing or compiling.
        last_resort = threading.Timer(_EXIT_WAIT_S, os._exit, [exit_code])
        last_resort.daemon = True
        if threading.active_count() > 1:
            last_resort.start()


def spread_lists(arguments: Sequence[str]) -> list[str]:
    """vLLM's `serve MODEL --flag a b` as `serve MODEL --flag a --flag b`."""
    command, first, *_ = *arguments, "", "-"
    has_model = not first.startswith("-") or any(a.split("=")[0] == "--model" for a in arguments)
    if command != "serve" or not has_model:
        return list(arguments)  # a flag's second value would be the model
    spread: list[str] = []
    for argument in arguments:
        flag = spread[-2] if len(spread) > 1 else ""
        if flag.replace("_", "-") in _LIST_FLAGS and not argument.startswith("-"):
            spread.append(flag)
        spread.append(argument)
    return spread


def _complete(server: ServerSettings) -> ServerSettings:
    """With the key from the environment, and the template from its file."""
    from_environment = [key for name in API_KEY_VARIABLES if (key := os.environ.get(name))]
    template = server.chat_template
    if template is not None and "{" not in template:
        template = read_text(expand_home(template))
        if not template.strip():
            raise SettingsError(f"the chat template {server.chat_template} is empty")
    keys = server.api_key or from_environment[:1]
    if not all(key.strip() for key in keys):
        raise SettingsError("an API key cannot be blank")
    return replace(server, api_key=keys, chat_template=template)
