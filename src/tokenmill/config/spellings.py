"""TensorRT-LLM's and vLLM's names for settings, and what each one means here."""

from collections.abc import Mapping
from typing import Any

from tokenmill.config.balancing import read_balancing
from tokenmill.config.kinds import Integer, Several, Unfit
from tokenmill.config.rank_sizes import BY_EXPERT, BY_REQUEST, WITHIN_EXPERT
from tokenmill.config.translation import Converted, NoEffect, Only, Opposite, RankSize, Rule, Same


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
