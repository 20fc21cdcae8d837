"""Writes docs/settings.md from the declarations."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby

from tokenmill.config.balancing import IGNORED_KEYS, Balancing
from tokenmill.config.declare import Option, options_of
from tokenmill.config.kinds import Choice
from tokenmill.config.sampling import SamplingParams
from tokenmill.config.serving import SERVER_SPELLINGS, ServerSettings
from tokenmill.config.settings import Settings
from tokenmill.config.speculation import SPECULATION_SPELLINGS, Speculation
from tokenmill.config.spellings import SPELLINGS
from tokenmill.config.structured import StructuredOutputsParams
from tokenmill.config.translation import Converted, NoEffect, Only, Opposite, RankSize, Rule, Same

COMMAND = "python -m tokenmill.config.reference > docs/settings.md"

_INTRODUCTION = f"""\
# Settings

A setting has one name as a keyword of `LLM`, as a key in a YAML file and, with dashes, as a flag.

```python
from tokenmill import LLM

llm = LLM("Qwen/Qwen3-8B", max_model_len=8192, enable_prefix_caching=False)
```

```sh
tokenmill chat Qwen/Qwen3-8B --max-model-len 8K --no-enable-prefix-caching
tokenmill chat Qwen/Qwen3-8B --config settings.yaml
```

```yaml
max_model_len: 8K
enable_prefix_caching: false
```

- A flag beats the file. A flag for one of the three memory budgets replaces all three in the file.
- Dashes and underscores are interchangeable in flags and keys. A mapping is JSON in a flag.
- `None` or `null` asks for the default.
- An unknown key, a value out of range, or one setting given twice with different values raises
  `SettingsError` before the model loads.
- In sizes, `k`, `m` and `g` are powers of 1,000 and `K`, `M` and `G` powers of 1,024, as in vLLM.
  `20GB` and `20GiB` work too.

This page is generated from the code. To regenerate it: `{COMMAND}`."""

_BALANCING = """\
### Keys of `eplb_config`

[Parallelism](parallelism.md) explains the modes and how load is balanced. A file is read once, as
the settings are checked, and relative paths start from the working directory.

```sh
tokenmill serve MODEL -tp 8 --eplb-config '{"num_redundant_experts": 8}'
tokenmill serve MODEL -tp 8 --eplb-config plan.yaml
```"""

_SPECULATION = """\
### Keys of `speculative_config`

[Speculative decoding](speculation.md) explains the methods. The second table has the spellings of
TensorRT-LLM and vLLM that are accepted too."""

_SERVER = """\
## Server

Only [`tokenmill serve`](serving.md) takes these. For a list, repeat the flag or give it JSON."""

_STRUCTURED = """\
## Structured outputs

These are the keywords of `StructuredOutputsParams`. Give exactly one."""

_SAMPLING = """\
## Sampling parameters

These are the keywords of `SamplingParams` and the fields of a [JSONL prompt](cli.md#input-files).
An invalid one raises `RequestError`.

Left unset, `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` come from
`override_generation_config`, else from the checkpoint's `generation_config.json`, else they are
neutral. So a request with none of them samples at temperature 1, as in vLLM, where TensorRT-LLM
would be greedy."""

_SPELLINGS = """\
## TensorRT-LLM's and vLLM's spellings

tokenmill's names are vLLM's wherever vLLM has the setting. The keys below are accepted too, and
`--extra_llm_api_options` is the same as `--config`. A dot marks a key inside a mapping:

```yaml
max_batch_size: 256
kv_cache_config:
  free_gpu_memory_fraction: 0.8
  enable_block_reuse: false
cuda_graph_config: null
```"""


def render() -> str:
    parts = [_INTRODUCTION]
    for group, members in groupby(options_of(Settings).items(), lambda item: item[1].group):
        parts += [f"## {group}", _options_table(dict(members))]
        if group == "Ranks":
            ignored = [f"vLLM's `{key}` has no effect: {why}." for key, why in IGNORED_KEYS.items()]
            parts += [_BALANCING, _options_table(options_of(Balancing)), "\n".join(ignored)]
        if group == "Speculation":
            parts += [_SPECULATION, _options_table(options_of(Speculation))]
            parts.append(_spellings_table(SPECULATION_SPELLINGS))
    parts += [_SERVER, _options_table(options_of(ServerSettings))]
    parts += [_SAMPLING, _options_table(options_of(SamplingParams))]
    parts += [_STRUCTURED, _options_table(options_of(StructuredOutputsParams)), _SPELLINGS]
    parts.append(_spellings_table({**SPELLINGS, **SERVER_SPELLINGS}))
    return "\n\n".join(parts) + "\n"


def _spellings_table(spellings: Mapping[str, Rule]) -> str:
    keys_by_meaning: dict[str, list[str]] = {}
    for key, rule in spellings.items():
        keys_by_meaning.setdefault(_meaning(rule), []).append(f"`{key}`")
    rows = [(", ".join(keys), meaning) for meaning, keys in keys_by_meaning.items()]
    return _table(("Key", "Meaning here"), rows)


def _options_table(options: Mapping[str, Option]) -> str:
    rows = []
    for name, option in options.items():
        default = "unset" if option.default in (None, ()) else _code(option.default)
        rows.append((f"`{name}`", default, _values(option), option.help))
    return _table(("Name", "Default", "Values", "Meaning"), rows)


def _values(option: Option) -> str:
    described = [option.kind.expected]
    if isinstance(option.kind, Choice):
        described += [f"{alias} is {to or 'unset'}" for alias, to in option.kind.aliases.items()]
    described += [f"{'empty' if v == '' else v} is unset" for v in option.unset if v is not None]
    if None in option.unset:
        described.append("None is no limit")
    return "; ".join(described)


def _meaning(rule: Rule) -> str:
    match rule:
        case Same(setting):
            return f"`{setting}`"
        case Opposite(setting):
            return f"The opposite of `{setting}`"
        case Converted(setting, _, note):
            return f"Sets `{setting}` from {note}"
        case RankSize(_, meaning):
            return meaning
        case NoEffect(why):
            return f"No effect, and logged as such: {why}"
        case Only(neutral, why):
            return f"Refused unless {' or '.join(map(_code, neutral or (None,)))}: {why}"


def _code(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    print(render(), end="")
