"""`speculative_config`: how tokens are drafted, in vLLM's keys and TensorRT-LLM's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.config.declare import option, options_of, unknown_key, validated
from tokenmill.config.files import parse_json
from tokenmill.config.kinds import Choice, Integer, Several, Switch, Table, Text, Unfit
from tokenmill.config.translation import NoEffect, Only, Rule, Same, translate
from tokenmill.errors import FileError, SettingsError

MOST_DRAFTS = 15
DEFAULT_DRAFTS = 3

_NO_TREE = "drafts form one chain, not a tree"
_OWN_TEXT = NoEffect("drafts follow the latest of the longest matches in the sequence itself")
SPECULATION_SPELLINGS: Mapping[str, Rule] = {
    "decoding_type": Same("method"),
    "speculative_model": Same("model"),
    "speculative_model_dir": Same("model"),
    "pytorch_weights_path": Same("model"),
    "max_draft_len": Same("num_speculative_tokens"),
    "prompt_lookup_num_tokens": Same("num_speculative_tokens"),
    "max_matching_ngram_size": Same("prompt_lookup_max"),
    "disable_by_batch_size": Same("max_concurrency"),
    "prompt_lookup_min": _OWN_TEXT,
    "is_keep_all": _OWN_TEXT,
    "is_use_oldest": _OWN_TEXT,
    "is_public_pool": _OWN_TEXT,
    "eagle3_one_model": NoEffect("the head always runs in its target's step"),
    "draft_tensor_parallel_size": NoEffect("the head is split over the ranks as its target is"),
    "max_model_len": NoEffect("the head drafts at any position"),
    "max_total_draft_tokens": NoEffect(_NO_TREE),
    "dynamic_tree_max_topK": NoEffect(_NO_TREE),
    "use_dynamic_tree": Only((False,), _NO_TREE),
    "eagle_choices": Only((), _NO_TREE),
    "speculative_token_tree": Only((), _NO_TREE),
}


def _describe_unknown(key: str) -> str:
    return unknown_key("key", key, [*options_of(Speculation), *SPECULATION_SPELLINGS])


@validated(SettingsError, _describe_unknown)
@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str | None = option(
        None,
        Choice(("ngram", "eagle3"), {"eagle": "eagle3"}),
        "ngram copies from earlier in the sequence; eagle3 runs a head. Unset: eagle3 if there "
        "is a model.",
    )
    model: str | None = option(None, Text(), "The folder or Hub name of an EAGLE-3 head.")
    revision: str | None = option(None, Text(), "The branch, tag or commit of a head on the Hub.")
    num_speculative_tokens: int | None = option(
        None,
        Integer(1, MOST_DRAFTS),
        f"Most drafts for a sequence in a step. Unset: what the head's config says, or "
        f"{DEFAULT_DRAFTS}.",
    )
    adaptive_depth: bool = option(
        True,
        Switch(),
        "Draft only as many as pay, by measured acceptance and step time. Off, the number is "
        "pinned, for benchmarks.",
    )
    max_concurrency: int | None = option(
        None, Integer(1), "Draft nothing while more sequences than this are decoding."
    )
    prompt_lookup_max: int = option(
        8, Integer(1, 32), "For ngram: most of the last tokens that are looked up."
    )
    quantization: str = option(
        "auto",
        Choice(("auto", "fp8", "nvfp4", "none")),
        "For eagle3: what an unquantized head becomes while loading. auto is fp8 on a GPU. It "
        "can change acceptance, but no output.",
    )
    eagle3_layers_to_capture: tuple[int, ...] = option(
        (),
        Several(Integer(-1), 16, "layer numbers"),
        "For eagle3: the target's layers whose outputs feed the head, in place of those in its "
        "config. They are taken in ascending order, then -1, which is the final norm.",
    )


class SpeculationTable(Table):
    """Becomes plain data under tokenmill's own keys, with `method` set."""

    def check(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise Unfit
        try:
            given = translate(
                value.items(), options_of(Speculation), SPECULATION_SPELLINGS, _describe_unknown
            )
            return _with_method(given)
        except SettingsError as error:
            raise SettingsError(f"speculative_config: {error}") from None

    def parse(self, text: str) -> Any:
        try:
            return parse_json(text, "speculative_config") if "{" in text else text
        except FileError as error:
            raise SettingsError(str(error)) from None


def _with_method(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("model") in ("ngram", "[ngram]"):  # as vLLM once wanted it
        given.setdefault("method", "ngram")
        del given["model"]
    if "model" in given:
        given.setdefault("method", "eagle3")
    if "method" not in given:
        raise SettingsError('give {"method": "ngram"}, or an EAGLE-3 head as {"model": "..."}')
    if given["method"] == "eagle3" and "model" not in given:
        raise SettingsError(
            "eagle3 needs a model: the folder or Hub name of a head. `tokenmill train-draft` "
            "makes one"
        )
    if given["method"] == "ngram" and "model" in given:
        raise SettingsError("ngram takes no model; leave out one of the two")
    return given
