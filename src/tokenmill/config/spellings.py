"""TensorRT-LLM's and vLLM's names for settings, and what each one means here."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.config.balancing import read_balancing
from tokenmill.config.declare import Option, brief, unknown_key
from tokenmill.config.kinds import Integer, Several, Switch, Unfit
from tokenmill.config.rank_sizes import BY_EXPERT, BY_REQUEST, WITHIN_EXPERT
from tokenmill.errors import SettingsError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Same:
    """Another name for a setting."""

    setting: str


@dataclass(frozen=True)
class Opposite:
    """A switch that is on when the setting is off."""

    setting: str


@dataclass(frozen=True)
class Converted:
    """A setting whose value is spelled differently. `convert` may give None, for "not set"."""

    setting: str
    convert: Callable[[Any], Any]
    note: str


@dataclass(frozen=True)
class NoEffect:
    """Accepted and logged: results are the same with or without it."""

    why: str
    switch: bool = False


@dataclass(frozen=True)
class Only:
    """Refused, unless its value asks for what tokenmill does anyway."""

    neutral: tuple[Any, ...]
    why: str


@dataclass(frozen=True)
class RankSize:
    """The size of one kind of parallelism, left under `name` for `settle_rank_sizes`."""

    name: str
    meaning: str


Rule = Same | Opposite | Converted | NoEffect | Only | RankSize


def _unless_zero(value: Any) -> Any:
    return None if value == 0 else value


def _largest(sizes: Any) -> int | None:
    return max(Several(Integer(1), 4096, "sizes").check(sizes), default=None)


def _model_impl(backend: Any) -> str:
    name = str(backend).lower().lstrip("_")
    if name not in ("pytorch", "autodeploy"):
        raise Unfit
    return "auto" if name == "pytorch" else name


def _load_balancer(config: Any) -> dict[str, Any]:
    return {"layer_updates_per_iter": 0, **read_balancing(config, "load_balancer")}


_GRAPH_LIMIT = Converted("max_cudagraph_capture_size", _unless_zero, "a size; 0 leaves it unset")
_GRAPH_SIZES = Converted("max_cudagraph_capture_size", _largest, "a list; its largest size is used")
_PADDING = NoEffect("steps are always padded to a captured size", switch=True)
_CHUNKING = NoEffect("long prompts are always computed in chunks", switch=True)
_POLICY = NoEffect("requests are admitted as pages allow, and preempted if they run out")
_KERNELS = NoEffect("kernels are chosen by device and shape")
_STEP_STATS = NoEffect("no per-step statistics are kept", switch=True)
_NO_PIPELINE = Only(
    (1, -1), "there is no pipeline parallelism; count every device in tensor_parallel_size"
)
_LAUNCH = NoEffect("tokenmill starts the ranks on one machine, and torchrun on several")
_COLLECTIVES = NoEffect("collectives are chosen by device and size")
_NO_PIXEL_CACHE = NoEffect(
    "resized images are not cached; encoded ones are, in encoder_cache_bytes"
)
_NO_PRUNING = Only((0,), "a video's tokens are not pruned")
_ENCODER_SCHEDULE = NoEffect("images are encoded as their tokens come up in a step")
_MEDIA_THREADS = NoEffect("the number of threads that read images is chosen for the machine")
_BY_REQUEST = RankSize(
    BY_REQUEST,
    "That many ranks, with `enable_attention_dp`. Refused if `tensor_parallel_size` is above 1 too",
)
_BY_EXPERT = RankSize(
    BY_EXPERT,
    "`enable_expert_parallel` if it equals `tensor_parallel_size`. Otherwise refused unless `1`",
)
_WITHIN_EXPERT = RankSize(
    WITHIN_EXPERT,
    "`enable_expert_parallel` if it is `1`. Otherwise refused unless it equals "
    "`tensor_parallel_size`",
)
_LOAD_BALANCER = Converted(
    "eplb_config",
    _load_balancer,
    "a mapping or a YAML file, in which layer_updates_per_iter is 0 unless given",
)

# A dot marks a key of a nested mapping. Every key without one is also a flag.
SPELLINGS: Mapping[str, Rule] = {
    "max_batch_size": Same("max_num_seqs"),
    "max_num_tokens": Same("max_num_batched_tokens"),
    "max_seq_len": Same("max_model_len"),
    "model_kwargs": Same("hf_overrides"),
    "tp_size": Same("tensor_parallel_size"),
    "tp": Same("tensor_parallel_size"),
    "backend": Converted("model_impl", _model_impl, "pytorch (for auto) or _autodeploy"),
    "disable_overlap_scheduler": Opposite("async_scheduling"),
    "disable_kv_cache_reuse": Opposite("enable_prefix_caching"),
    "kv_cache_free_gpu_memory_fraction": Same("free_gpu_memory_fraction"),
    "kv_cache_free_gpu_mem_fraction": Same("free_gpu_memory_fraction"),
    "kv_cache_config.free_gpu_memory_fraction": Same("free_gpu_memory_fraction"),
    "kv_cache_config.dtype": Same("kv_cache_dtype"),
    "kv_cache_config.enable_block_reuse": Same("enable_prefix_caching"),
    "kv_cache_config.tokens_per_block": Same("block_size"),
    "kv_cache_config.max_tokens": Same("kv_cache_max_tokens"),
    "kv_cache_config.max_gpu_total_bytes": Converted(
        "kv_cache_max_bytes", _unless_zero, "a size; 0 is unset"
    ),
    "kv_cache_config.enable_partial_reuse": NoEffect("only whole pages are reused"),
    "kv_cache_config.host_cache_size": Only((0,), "pages are not offloaded to the host"),
    "kv_cache_config.max_attention_window": Only((), "windows come from the model's config"),
    "cuda_graph_config": Converted(
        "enforce_eager", lambda config: config is None, "a mapping, or null for no graphs"
    ),
    "cuda_graph_config.max_batch_size": _GRAPH_LIMIT,
    "cuda_graph_config.batch_sizes": _GRAPH_SIZES,
    "cuda_graph_config.enable_padding": _PADDING,
    "use_cuda_graph": Opposite("enforce_eager"),
    "cuda_graph_max_batch_size": _GRAPH_LIMIT,
    "cuda_graph_batch_sizes": _GRAPH_SIZES,
    "cuda_graph_padding_enabled": _PADDING,
    "enable_chunked_prefill": _CHUNKING,
    "enable_chunked_context": _CHUNKING,
    "scheduler_config.capacity_scheduler_policy": _POLICY,
    "scheduler_policy": _POLICY,
    "max_input_len": NoEffect("prompts are limited by max_model_len alone"),
    "attn_backend": _KERNELS,
    "moe_backend": _KERNELS,
    "moe_config.backend": _KERNELS,
    "moe_config.max_num_tokens": _KERNELS,
    "enable_min_latency": NoEffect(_KERNELS.why, switch=True),
    "guided_decoding_backend": NoEffect("structured output always uses llguidance"),
    "stream_interval": NoEffect("every token is streamed"),
    "num_postprocess_workers": NoEffect("text is decoded without worker processes"),
    "print_iter_log": _STEP_STATS,
    "enable_iter_perf_stats": _STEP_STATS,
    "return_perf_metrics": NoEffect("every result carries its metrics", switch=True),
    "disable_log_stats": _STEP_STATS,
    "swap_space": NoEffect("preempted requests are recomputed"),
    "structured_outputs_config": NoEffect("structured output always uses llguidance"),
    "compilation_config": NoEffect("nothing is compiled with torch.compile"),
    "distributed_executor_backend": _LAUNCH,
    "gpus_per_node": _LAUNCH,
    "allreduce_strategy": _COLLECTIVES,
    "all2all_backend": _COLLECTIVES,
    "multimodal_config.encoder_cache_max_bytes": Same("encoder_cache_bytes"),
    "multimodal_config.encoder_scheduling_policy": _ENCODER_SCHEDULE,
    "multimodal_config.encoder_side_stream_max_ahead": _ENCODER_SCHEDULE,
    "multimodal_config.encoder_cuda_graph": _KERNELS,
    "multimodal_config.video_pruning_rate": _NO_PRUNING,
    "video_pruning_rate": _NO_PRUNING,
    "mm_processor_cache_gb": _NO_PIXEL_CACHE,
    "mm_processor_cache_type": _NO_PIXEL_CACHE,
    "mm_shm_cache_max_object_size_mb": _NO_PIXEL_CACHE,
    "disable_mm_preprocessor_cache": NoEffect(_NO_PIXEL_CACHE.why, switch=True),
    "mm_encoder_attn_backend": _KERNELS,
    "mm_encoder_tp_mode": NoEffect("a vision tower is laid over the ranks in one way"),
    "skip_mm_profiling": NoEffect("the memory plan always counts the vision tower", switch=True),
    "interleave_mm_strings": NoEffect("images always keep their place in the text", switch=True),
    "num_media_load_workers": _MEDIA_THREADS,
    "num_input_processor_workers": _MEDIA_THREADS,
    "media_io_kwargs": Only(
        ({},), "every frame that is sent is used, and what is transparent becomes white"
    ),
    "enable_mm_embeds": Only((False,), "images are taken as pixels, not as embeddings"),
    "download_dir": Only((), "models go to the Hub's cache, which HF_HOME moves"),
    "task": Only(("auto", "generate"), "models only generate"),
    "tokenizer_mode": Only(("auto", "hf"), "tokenizers are loaded by transformers"),
    "tokenizer_revision": Only((), "use revision, or give tokenizer a folder"),
    "max_beam_width": Only((1,), "there is no beam search"),
    "cpu_offload_gb": Only((0,), "weights are not offloaded to the host"),
    "enable_lora": Only((False,), "LoRA adapters are not loaded"),
    "pipeline_parallel_size": _NO_PIPELINE,
    "pp_size": _NO_PIPELINE,
    "pp": _NO_PIPELINE,
    "data_parallel_size": _BY_REQUEST,
    "dp": _BY_REQUEST,
    "moe_tensor_parallel_size": _WITHIN_EXPERT,
    "moe_expert_parallel_size": _BY_EXPERT,
    "ep_size": _BY_EXPERT,
    "ep": _BY_EXPERT,
    "moe_config.load_balancer": _LOAD_BALANCER,
    "moe_load_balancer": _LOAD_BALANCER,
}
_RANK_SIZE = Option(Integer(1), None, help="", group="", unset=(-1,))
_NULL_MATTERS = ("cuda_graph_config", "api_key")  # for other keys it asks for the default
_SECTIONS = {key.partition(".")[0] for key in SPELLINGS if "." in key}


def translate(
    given: Iterable[tuple[Any, Any]],
    own: Mapping[str, Option],
    spellings: Mapping[str, Rule] = SPELLINGS,
    describe_unknown: Callable[[str], str] | None = None,
) -> dict[str, Any]:
    """Checked values under the names of `own` and of `RankSize` rules, from any spelling."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, raw in _flatten(given):
        rule = Same(key) if key in own else spellings.get(key)
        if rule is None:
            raise SettingsError((describe_unknown or partial(_describe_unknown, own=own))(key))
        if raw is None and key not in _NULL_MATTERS:
            continue
        for setting, value in _apply(rule, key, raw, own):
            source = f"{key}={brief(raw)}"
            if values.setdefault(setting, value) != value:
                raise SettingsError(
                    f"{setting} is given twice, as {sources[setting]} and as {source}; keep one"
                )
            sources[setting] = source
    return values


def _flatten(given: Iterable[tuple[Any, Any]], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in given:
        key = prefix + str(name).replace("-", "_")  # vLLM's files spell keys like its flags
        if key not in _SECTIONS or key in SPELLINGS:
            yield key, value
        if key in _SECTIONS and value is not None:
            if not isinstance(value, Mapping):
                raise SettingsError(f"{key} must be a mapping, not {brief(value)}")
            yield from _flatten(value.items(), f"{key}.")


def _apply(rule: Rule, key: str, raw: Any, own: Mapping[str, Option]) -> Iterator[tuple[str, Any]]:
    match rule:
        case Same(setting):
            yield setting, own[setting].read(key, raw, SettingsError)
        case Opposite(setting):
            yield setting, not own[setting].read(key, raw, SettingsError)
        case Converted(setting, convert, note):
            try:
                value = convert(_from_text(raw))
            except Unfit:
                raise SettingsError(f"{key} must be {note}, not {brief(raw)}") from None
            if value is not None:
                yield setting, own[setting].read(key, value, SettingsError)
        case RankSize(name):
            if (size := _RANK_SIZE.read(key, raw, SettingsError)) is not None:
                yield name, size
        case NoEffect(why):
            logger.warning("%s has no effect here: %s", key, why)
        case Only(neutral, why):
            if _from_text(raw) not in neutral:
                raise SettingsError(f"{key}={brief(raw)} is not supported: {why}")


def _from_text(value: Any) -> Any:
    for kind in (Integer(0), Switch()):
        if isinstance(value, str):
            value = kind.parse(value)
    return value


def _describe_unknown(key: str, own: Mapping[str, Option]) -> str:
    if key == "model":
        return "model is not a setting: give it as the first argument"
    section, dot, name = key.rpartition(".")
    if dot and section in _SECTIONS:
        inside = [other.partition(".")[2] for other in SPELLINGS if other.startswith(section + dot)]
        return unknown_key(f"{section} key", name, inside)
    # A nested key that lost its indentation is better explained than guessed at.
    for other in SPELLINGS:
        if other.endswith(f".{key}"):
            return f"unknown setting {key!r}; did you mean {other!r}?"
    return unknown_key("setting", key, {*own, *SPELLINGS, *_SECTIONS})
