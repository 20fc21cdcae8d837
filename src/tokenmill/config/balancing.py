"""`eplb_config`: how experts are placed on ranks, in TensorRT-LLM's keys and vLLM's."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.config.declare import brief, option, options_of, unknown_key, validated
from tokenmill.config.files import expand_home, parse_json
from tokenmill.config.kinds import Choice, Integer, Number, Several, Switch, Table, Text, Unfit
from tokenmill.config.yaml_file import read_yaml
from tokenmill.errors import FileError, SettingsError

logger = logging.getLogger(__name__)

MOST_SLOTS = 2**15
LAYER = Integer(0, 2**15)

# vLLM's keys that change nothing here, and why.
IGNORED_KEYS = {
    "log_balancedness_interval": "imbalance is logged whenever the load is read",
    "communicator": "experts move by torch.distributed",
}


class _Assignments(Table):
    expected = "a mapping from layer numbers to lists of expert numbers"
    _experts = Several(Integer(0, MOST_SLOTS), MOST_SLOTS, "expert numbers")

    def check(self, value: Any) -> dict[int, list[int]]:
        if not isinstance(value, Mapping):
            raise Unfit
        plan: dict[int, list[int]] = {}
        for key, experts in value.items():
            layer = LAYER.check(LAYER.parse(key) if isinstance(key, str) else key)
            if layer in plan:
                raise SettingsError(f"initial_global_assignments has layer {layer} twice")
            try:
                plan[layer] = list(self._experts.check(experts))
            except Unfit:
                raise SettingsError(
                    f"layer {layer} of initial_global_assignments must be a list of expert "
                    f"numbers, such as [0, 1, 2, 0], not {brief(experts)}"
                ) from None
        return plan


class _Destination(Text):
    """Made absolute, as the process that writes it may have another working directory."""

    metavar = "FILE"

    @property
    def expected(self) -> str:
        return "a path"

    def check(self, value: Any) -> str:
        path = super().check(value)
        if "\0" in path:
            raise Unfit
        return str(expand_home(path).absolute())


@validated(SettingsError, lambda name: unknown_key("eplb_config key", name, options_of(Balancing)))
@dataclass(frozen=True, kw_only=True)
class Balancing:
    num_slots: int | None = option(
        None,
        Integer(1, MOST_SLOTS),
        "Slots for experts in each layer, on all ranks together. Spare ones hold copies of busy "
        "experts. Unset: as many as the plan has, or else one for each expert.",
    )
    num_redundant_experts: int | None = option(
        None, Integer(0, MOST_SLOTS), "The same, as the number of spare slots."
    )
    initial_global_assignments: Mapping[int, Sequence[int]] | None = option(
        None,
        _Assignments(),
        "The plan to start from: for each layer, the expert in each slot. `tokenmill balance` "
        "writes one. Layers that are not run, such as DeepSeek's prediction layer, are ignored.",
    )
    layer_updates_per_iter: int = option(
        1, Integer(0), "Most layers whose experts move in one step. With 0, none ever moves."
    )
    step_interval: int = option(
        100, Integer(1), "Steps between readings of the load. A round of moves follows each."
    )
    window_size: int = option(1000, Integer(1), "Steps that load is remembered for.")
    min_gain: float = option(
        0.05, Number(0, 1), "Experts move only if the busiest rank's load falls by this share."
    )
    policy: str = option(
        "global",
        Choice(("global", "hierarchical"), {"default": "global"}),
        "global moves experts between any ranks; hierarchical keeps them on their machine.",
    )
    use_async: bool = option(True, Switch(), "Send experts' weights while steps run.")
    log_balancedness: bool = option(False, Switch(), "Log each reading's imbalance, as info.")
    record_path: str | None = option(
        None, _Destination(), "A file to record each expert's load in, for `tokenmill balance`."
    )


class BalancingTable(Table):
    """Becomes plain data that needs no file, so that it means the same on every machine."""

    expected = "a mapping, or the path of a YAML file"
    metavar = "JSON|FILE"

    def check(self, value: Any) -> dict[str, Any]:
        return read_balancing(value, "eplb_config")

    def parse(self, text: str) -> Any:
        return text


def read_balancing(value: Any, setting: str) -> dict[str, Any]:
    """The checked keys that a mapping, JSON text or a YAML file sets. Raises `Unfit` for others."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            value = parse_json(value, setting)
        except FileError as error:
            raise SettingsError(str(error)) from None
    if isinstance(value, Mapping):
        return _check_keys(value, setting)
    path = _Destination().check(value)
    # An empty file is more likely a plan that was lost than a wish for the defaults.
    if not (given := read_yaml(path)):
        raise FileError(f"{path} is empty; {setting} needs lines such as 'num_slots: 288'")
    try:
        return _check_keys(given, setting)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def _check_keys(given: Mapping[Any, Any], setting: str) -> dict[str, Any]:
    options = options_of(Balancing)
    checked: dict[str, Any] = {}
    for key, raw in given.items():
        name = str(key).replace("-", "_")
        if name not in options and name not in IGNORED_KEYS:
            raise SettingsError(_describe_unknown(key, setting))
        if raw is None:
            continue
        if name in IGNORED_KEYS:
            logger.warning("%s.%s has no effect here: %s", setting, name, IGNORED_KEYS[name])
            continue
        value = options[name].read(f"{setting}.{name}", raw, SettingsError)
        if checked.setdefault(name, value) != value:
            raise SettingsError(f"{setting}.{name} is given twice, with different values; keep one")
    return checked


def _describe_unknown(key: Any, setting: str) -> str:
    if key == "format":
        return f"{setting} takes a plan, not a recorded load; `tokenmill balance` makes one from it"
    if str(key).isdecimal():
        return f"layer {key} must be indented under initial_global_assignments"
    return unknown_key(f"{setting} key", key, [*options_of(Balancing), *IGNORED_KEYS])
