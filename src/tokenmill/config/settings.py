"""The engine's settings. Flags, YAML keys, validation and docs/settings.md derive from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.config.balancing import Balancing, BalancingTable
from tokenmill.config.declare import option, options_of, unknown_key, validated
from tokenmill.config.kinds import (
    Choice,
    Device,
    Domain,
    Integer,
    Number,
    PowerOfTwo,
    Several,
    Size,
    Switch,
    Table,
    Text,
)
from tokenmill.config.media_limits import DEFAULT_LIMITS, read_limits
from tokenmill.config.rank_sizes import settle_rank_sizes
from tokenmill.config.sampling import NEUTRAL, SamplingParams
from tokenmill.config.speculation import Speculation, SpeculationTable
from tokenmill.config.spellings import SPELLINGS
from tokenmill.config.translation import translate
from tokenmill.errors import SettingsError

_model = partial(option, group="Model")
_capacity = partial(option, group="Capacity")
_numbers = partial(option, group="Numbers")
_images = partial(option, group="Images")
_ranks = partial(option, group="Ranks")
_speculation = partial(option, group="Speculation")

_FRACTION = Number(0, 1, above_low=True)
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "half": "float16",
    "fp16": "float16",
    "float": "float32",
    "fp32": "float32",
}
# vLLM's names for what a checkpoint's own config says.
_CHECKPOINT_METHODS = (
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
    "compressed-tensors",
    "compressed_tensors",
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
)


@validated(SettingsError, lambda name: unknown_key("setting", name, options_of(Settings)))
@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked settings under tokenmill's own names. `resolve_settings` takes the others too."""

    dtype: str = _model(
        "auto",
        Choice(("auto", "bfloat16", "float16", "float32"), _DTYPE_ALIASES),
        "The type of activations and unquantized weights. auto suits the checkpoint and device.",
    )
    device: str = _model(
        "auto", Device(), "Where the model runs. auto takes a GPU if there is one."
    )
    revision: str | None = _model(None, Text(), "The branch, tag or commit of a Hub model.")
    tokenizer: str | None = _model(
        None, Text(), "A folder or Hub name to take the tokenizer from, if not the model's own."
    )
    skip_tokenizer_init: bool = _model(
        False, Switch(), "Load no tokenizer: prompts and answers are token ids."
    )
    trust_remote_code: bool = _model(
        False, Switch(), "Run the Python code that a checkpoint ships for its config or tokenizer."
    )
    hf_overrides: Mapping[str, Any] | None = _model(
        None, Table(), "Values that replace those of the model's config.json."
    )
    load_format: str = _model(
        "auto",
        Choice(("auto", "dummy"), {"safetensors": "auto"}),
        "dummy makes random weights from config.json alone, for benchmarks.",
    )
    model_impl: str = _model(
        "auto",
        Choice(("auto", "native", "autodeploy"), {"vllm": "native", "transformers": "autodeploy"}),
        "native runs tokenmill's own file for the architecture, and autodeploy rewrites "
        "transformers' model. auto takes the first if there is one.",
    )
    seed: int | None = _model(
        None, Integer(0), "Seeds dummy weights, and requests that have no seed of their own."
    )
    generation_config: str = _model(
        "auto",
        Choice(("auto", "none"), {"vllm": "none"}),
        "auto takes sampling defaults from the checkpoint's generation_config.json; none does not.",
    )
    override_generation_config: Mapping[str, float] | None = _model(
        None, Table(), f"Sampling defaults that beat the checkpoint's: {', '.join(NEUTRAL)}."
    )

    max_model_len: int | None = _capacity(
        None,
        Size(2),
        "Most tokens in a prompt and its answer. Unset: the model's limit, or as many as fit.",
        unset=("auto", -1),
    )
    max_num_seqs: int | None = _capacity(
        None, Size(1), "Most sequences that run at once. Unset: chosen for the device."
    )
    max_num_batched_tokens: int | None = _capacity(
        None, Size(1), "Most tokens computed in one step. Unset: chosen for the device."
    )
    gpu_memory_utilization: float = _capacity(
        0.9, _FRACTION, "The share of the GPU's total memory to use, weights included."
    )
    free_gpu_memory_fraction: float | None = _capacity(
        None,
        _FRACTION,
        "The KV cache's share of the memory left free after loading, as in TensorRT-LLM. "
        "Replaces gpu_memory_utilization.",
    )
    kv_cache_memory_bytes: int | None = _capacity(
        None, Size(1), "The KV cache's size in bytes, such as 20GiB. Replaces both shares."
    )
    kv_cache_max_tokens: int | None = _capacity(
        None, Size(1), "A cap on the KV cache, in tokens, whatever the memory allows."
    )
    kv_cache_max_bytes: int | None = _capacity(None, Size(1), "The same, in bytes.")
    block_size: int = _capacity(32, PowerOfTwo(1, 256), "Tokens in a page of the KV cache.")
    enable_prefix_caching: bool = _capacity(
        True, Switch(), "Reuse the KV cache of prompts that begin alike."
    )
    enforce_eager: bool = _capacity(
        False, Switch(), "Capture no CUDA graphs: a quicker start, and slower steps."
    )
    max_cudagraph_capture_size: int = _capacity(
        2048, Size(1), "The largest step, in tokens, that gets a CUDA graph."
    )
    async_scheduling: bool = _capacity(
        True, Switch(), "Launch each step before reading the tokens of the one before."
    )

    quantization: str | None = _numbers(
        None,
        Choice(("fp8", "nvfp4"), dict.fromkeys(("none", *_CHECKPOINT_METHODS))),
        "Quantize the weights while loading. A quantized checkpoint needs no setting.",
    )
    kv_cache_dtype: str = _numbers(
        "auto",
        Choice(("auto", "fp8", "model"), {"fp8_e4m3": "fp8", "float8_e4m3fn": "fp8"}),
        "The KV cache's format. auto follows the checkpoint; model is unquantized.",
    )
    quantize_activations: bool = _numbers(
        True,
        Switch(),
        "Quantize activations as the checkpoint says, where the hardware gains from it. "
        "Off, quantized layers compute on their decoded weights.",
    )

    limit_mm_per_prompt: Mapping[str, int] | None = _images(
        None,
        Table(),
        'Most images and videos in a request, as in {"image": 32, "video": 4}, which are the '
        "defaults. With 0 for all, no vision tower is loaded.",
    )
    language_model_only: bool = _images(
        False, Switch(), "Take no images or videos, whatever limit_mm_per_prompt says."
    )
    mm_processor_kwargs: Mapping[str, Any] | None = _images(
        None, Table(), "How images are resized, in place of the model's own values."
    )
    max_num_encoder_tokens: int | None = _images(
        None,
        Size(1),
        "Most tokens' worth of images encoded in one step, though a larger image is encoded "
        "whole. Unset: max_num_batched_tokens.",
    )
    encoder_cache_bytes: int = _images(
        256 << 20,
        Size(0),
        "Room for encoded images, in use or kept for reuse. It always holds the largest one.",
    )
    max_image_pixels: int = _images(
        8192 * 8192, Size(1), "Most pixels in an image or a frame as it is sent, before resizing."
    )
    max_image_bytes: int = _images(32 << 20, Size(1), "Most bytes in an image's file.")
    max_video_frames: int = _images(256, Size(1), "Most frames in a video.")
    media_fetch_timeout: float = _images(
        10.0,
        Number(0, 3600, above_low=True),
        "Most seconds to fetch an image, from looking up its host to its last byte.",
    )
    allowed_local_media_path: str | None = _images(
        None, Text(), "The folder that file: URLs may read from. Unset: none may.", unset=("",)
    )
    allowed_media_domains: tuple[str, ...] = _images(
        (),
        Several(Domain(), 1024, "host names, such as example.com or *.example.com"),
        "The only hosts that images are fetched from, also after a redirect. Unset: any.",
    )
    allow_private_media_urls: bool = _images(
        False,
        Switch(),
        "Also fetch images from addresses that are not public, such as this machine's and its "
        "network's. Whoever can send a request can then reach those.",
    )

    tensor_parallel_size: int = _ranks(
        1,
        Integer(1),
        "The number of ranks: processes with a GPU each, or on a CPU. Unless other settings say "
        "otherwise, every layer is split over them.",
    )
    enable_expert_parallel: bool = _ranks(
        False, Switch(), "Give each rank some of the experts, whole, instead of a part of each."
    )
    enable_attention_dp: bool = _ranks(
        False,
        Switch(),
        "Give each rank its own requests and KV cache, and all the weights but those of other "
        "ranks' experts. Implies enable_expert_parallel.",
    )
    enable_eplb: bool = _ranks(
        False,
        Switch(),
        "Move experts between ranks to even out the load. Implies enable_expert_parallel.",
    )
    eplb_config: Mapping[str, Any] | None = _ranks(
        None,
        BalancingTable(),
        "Spare slots, a plan, when experts move, and where their load is recorded. "
        "Implies enable_eplb.",
    )
    disable_custom_all_reduce: bool = _ranks(
        False, Switch(), "Leave all sums between GPUs to NCCL, and none to symmetric memory."
    )

    speculative_config: Mapping[str, Any] | None = _speculation(
        None,
        SpeculationTable(),
        'Guess tokens ahead and check several in one step: {"method": "ngram"}, or an EAGLE-3 '
        'head as {"model": "..."}.',
    )

    def __post_init__(self) -> None:
        if self.override_generation_config:
            defaults = _check_sampling_defaults(self.override_generation_config)
            object.__setattr__(self, "override_generation_config", defaults)
        if self.limit_mm_per_prompt:
            object.__setattr__(self, "limit_mm_per_prompt", read_limits(self.limit_mm_per_prompt))

    @property
    def media_limits(self) -> Mapping[str, int]:
        """By modality, how many a request may have."""
        if self.language_model_only:
            return dict.fromkeys(DEFAULT_LIMITS, 0)
        return {**DEFAULT_LIMITS, **(self.limit_mm_per_prompt or {})}

    @property
    def keeps_experts_whole(self) -> bool:
        """If not, each is split over the ranks like any MLP."""
        balances = self.enable_eplb or self.eplb_config is not None
        return self.enable_expert_parallel or self.enable_attention_dp or balances

    @property
    def balancing(self) -> Balancing | None:
        """None if load is neither counted nor balanced."""
        if not self.enable_eplb and self.eplb_config is None:
            return None
        return Balancing(**self.eplb_config or {})

    @property
    def speculation(self) -> Speculation | None:
        return Speculation(**self.speculative_config) if self.speculative_config else None


def _check_sampling_defaults(defaults: Mapping[str, float]) -> dict[str, float]:
    checked = {}
    for name, value in defaults.items():
        if name not in NEUTRAL:
            raise SettingsError(
                f"{unknown_key('override_generation_config key', name, NEUTRAL)} "
                f"(it takes {', '.join(NEUTRAL)})"
            )
        if value is not None:
            declared = options_of(SamplingParams)[name]
            checked[name] = declared.read(
                f"override_generation_config.{name}", value, SettingsError
            )
    return checked


def resolve_settings(options: Mapping[str, Any]) -> Settings:
    """Settings from keywords in tokenmill's, vLLM's or TensorRT-LLM's spelling."""
    translated = translate(options.items(), options_of(Settings), SPELLINGS)
    return Settings(**settle_rank_sizes(translated))
