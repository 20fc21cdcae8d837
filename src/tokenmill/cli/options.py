"""Flags made from the declarations of `Settings` and `SamplingParams`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.cli.terminal import set_up_logging
from tokenmill.config.declare import Option, options_of
from tokenmill.config.kinds import Several, Switch
from tokenmill.config.rank_sizes import settle_rank_sizes
from tokenmill.config.sampling import SamplingParams
from tokenmill.config.serving import SERVER_SPELLINGS, ServerSettings
from tokenmill.config.settings import Settings
from tokenmill.config.spellings import SPELLINGS
from tokenmill.config.translation import NoEffect, Only, Opposite, Rule, translate
from tokenmill.config.yaml_file import read_yaml
from tokenmill.errors import RequestError, SettingsError

_SETTINGS_FILE_FLAGS = {"--config", "--extra-llm-api-options"}

Command = Callable[..., None]
Given = dict[str, list[Any]]  # for each flag on the command line, its values in order

_MEMORY_BUDGETS = ("gpu_memory_utilization", "free_gpu_memory_fraction", "kv_cache_memory_bytes")


@dataclass(frozen=True)
class _Flag:
    """Collects raw values, so that flags are checked by the same code as keywords and YAML."""

    name: str
    switch: bool = False
    help: str | None = None  # None hides the flag
    panel: str | None = None
    metavar: str | None = None
    aliases: tuple[str, ...] = ()

    def parameter(self, name: str) -> inspect.Parameter:
        dashed = self.name.replace("_", "-")
        option = typer.Option(
            f"--{dashed}/--no-{dashed}" if self.switch else f"--{dashed}",
            *self.aliases,
            help=self.help,
            hidden=self.help is None,
            metavar=None if self.switch else self.metavar,
            rich_help_panel=self.panel,
            show_default=False,
        )
        values = list[bool] | None if self.switch else list[str] | None
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[values, option]
        )


def _flag_of(name: str, option: Option, panel: str, default: Any) -> _Flag:
    switch = isinstance(option.kind, Switch)
    help = option.help
    if isinstance(option.kind, Several):
        help += " May be repeated."
    elif default not in (None, False):
        help += f" Default: {'on' if switch else default}."
    return _Flag(name, switch, help, panel, option.kind.metavar)


def _settings_flags(own: Mapping[str, Option], spellings: Mapping[str, Rule]) -> Iterator[_Flag]:
    yield _Flag("config", help="A YAML file of settings. Flags beat it.", metavar="FILE")
    yield _Flag("extra_llm_api_options")
    for name, option in own.items():
        yield _flag_of(name, option, option.group, option.default)
    for name, rule in spellings.items():
        switch = (
            isinstance(rule, Opposite)
            or (isinstance(rule, NoEffect) and rule.switch)
            or (isinstance(rule, Only) and any(value is False for value in rule.neutral))
        )
        if "." not in name and name != "cuda_graph_config":
            yield _Flag(name, switch, aliases=(f"-{name}",) if name in ("tp", "pp", "dp") else ())


def _merge_settings(
    given: Given, own: Mapping[str, Option], spellings: Mapping[str, Rule]
) -> dict[str, Any]:
    paths = {
        Path(path) for path in given.pop("config", []) + given.pop("extra_llm_api_options", [])
    }
    if len(paths) > 1:
        raise SettingsError(f"give one settings file, not {' and '.join(sorted(map(str, paths)))}")
    for name, values in given.items():
        if len(values) > 1 and name in own and isinstance(own[name].kind, Several):
            given[name] = [values]  # repeating such a flag adds to it
    flags = ((name, value) for name in given for value in given[name])
    from_flags = translate(flags, own, spellings)
    from_file: dict[str, Any] = {}
    for path in paths:
        try:
            from_file = translate(read_yaml(path).items(), own, spellings)
        except SettingsError as error:
            raise SettingsError(f"{path}: {error}") from None
    # The budgets replace one another, so one from the file could otherwise outrank a flag.
    if any(name in from_flags for name in _MEMORY_BUDGETS):
        from_file = {name: from_file[name] for name in from_file if name not in _MEMORY_BUDGETS}
    merged = settle_rank_sizes(from_file | from_flags)
    # Fail now, not after seconds of importing torch.
    Settings(**{name: merged[name] for name in merged.keys() & options_of(Settings)})
    return merged


def with_settings(command: Command) -> Command:
    """Turn a command's parameter `settings` into every settings flag, --config and --verbose."""
    return _with_options(command, options_of(Settings), SPELLINGS)


def with_server_settings(command: Command) -> Command:
    """As `with_settings`, with the server's own among them."""
    own = {**options_of(ServerSettings), **options_of(Settings)}
    return _with_options(command, own, {**SPELLINGS, **SERVER_SPELLINGS})


def with_some_settings(*names: str) -> Callable[[Command], Command]:
    """As `with_settings`, for a command that starts no engine: these flags and no others."""
    own = {name: options_of(Settings)[name] for name in names}
    flags = [_flag_of(name, option, option.group, option.default) for name, option in own.items()]
    return lambda command: _expand(
        command, "settings", flags, lambda given: _merge_settings(given, own, {})
    )


def _with_options(
    command: Command, own: Mapping[str, Option], spellings: Mapping[str, Rule]
) -> Command:
    def collect(given: Given) -> dict[str, Any]:
        set_up_logging(verbose=given.pop("verbose", [False])[-1])
        return _merge_settings(given, own, spellings)

    verbose = _Flag("verbose", True, "Log start-up details to stderr.", aliases=("-v",))
    return _expand(command, "settings", [verbose, *_settings_flags(own, spellings)], collect)


def with_sampling(
    *, defaults: Mapping[str, Any], without: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Turn a command's parameter `sampling` into flags; it receives a `SamplingParams`."""
    # --seed is the engine's: one seed shared by every prompt would tie their draws together.
    options = {
        name: option
        for name, option in options_of(SamplingParams).items()
        if name not in ("seed", *without)
    }

    def collect(given: Given) -> SamplingParams:
        read = {name: _read_sampling_flag(name, options[name], given[name]) for name in given}
        return SamplingParams(**{**defaults, **read})

    flags = [
        _flag_of(name, option, "Sampling", defaults.get(name, option.default))
        for name, option in options.items()
    ]
    return lambda command: _expand(command, "sampling", flags, collect)


def _read_sampling_flag(name: str, option: Option, values: list[Any]) -> Any:
    if isinstance(option.kind, Several):
        return [option.kind.item.parse(value) for value in values]
    first, *others = (option.read(name, value, RequestError) for value in values)
    if any(other != first for other in others):
        raise RequestError(f"{name} is given twice, with different values; keep one")
    return first


def _expand(
    command: Command, target: str, flags: list[_Flag], collect: Callable[[Given], Any]
) -> Command:
    """Replace the parameter `target` by `flags`. The command's own flags keep their names."""
    signature = inspect.signature(command, eval_str=True)
    kept = [parameter for parameter in signature.parameters.values() if parameter.name != target]
    added = {
        f"{target}_flag_{flag.name}": flag
        for flag in flags
        if flag.name not in signature.parameters
    }

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        values = {flag.name: arguments.pop(name, None) for name, flag in added.items()}
        given = {name: list(value) for name, value in values.items() if value}
        command(**arguments, **{target: collect(given)})

    parameters = kept + [flag.parameter(name) for name, flag in added.items()]
    expanded.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def settings_files(context: typer.Context) -> list[Path]:
    named = [flag for flag in context.command.params if _SETTINGS_FILE_FLAGS & set(flag.opts)]
    return [Path(path) for flag in named for path in context.params[flag.name or ""] or ()]
