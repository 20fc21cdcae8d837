import math
from pathlib import Path

import pytest
import torch

from tokenmill.config import reference
from tokenmill.config.settings import Settings, resolve_settings
from tokenmill.errors import SettingsError


@pytest.mark.parametrize(
    "given, meant",
    [
        ({"dtype": "half"}, {"dtype": "float16"}),
        ({"dtype": torch.bfloat16}, {"dtype": "bfloat16"}),
        ({"device": torch.device("cuda", 1)}, {"device": "cuda:1"}),
        ({"tokenizer": Path("folder")}, {"tokenizer": "folder"}),
        ({"kv_cache_dtype": "FP8_E4M3"}, {"kv_cache_dtype": "fp8"}),
        ({"generation_config": "vllm"}, {"generation_config": "none"}),
        ({"max-model-len": "32k"}, {"max_model_len": 32_000}),
        ({"max_model_len": "32K"}, {"max_model_len": 32_768}),
        ({"max_model_len": "25.6k"}, {"max_model_len": 25_600}),
        ({"kv_cache_memory_bytes": "2GB"}, {"kv_cache_memory_bytes": 2 * 10**9}),
        ({"kv_cache_memory_bytes": "1.5 GiB"}, {"kv_cache_memory_bytes": 3 * 2**29}),
        ({"max_model_len": -1, "enable_prefix_caching": None, "quantization": "none"}, {}),
        (
            {"max_batch_size": 3, "max_num_tokens": 5, "max_seq_len": 7},
            {"max_num_seqs": 3, "max_num_batched_tokens": 5, "max_model_len": 7},
        ),
        ({"max_batch_size": "1K", "max_num_seqs": 1024}, {"max_num_seqs": 1024}),
        ({"model_kwargs": {"rope_theta": 5}}, {"hf_overrides": {"rope_theta": 5}}),
        ({"disable_overlap_scheduler": True}, {"async_scheduling": False}),
        ({"cuda_graph_config": None}, {"enforce_eager": True}),
        ({"use_cuda_graph": False}, {"enforce_eager": True}),
        ({"cuda_graph_config": {"max_batch_size": 0, "batch_sizes": None}}, {}),
        ({"cuda_graph_config": {"batch_sizes": [1, 64, 8]}}, {"max_cudagraph_capture_size": 64}),
        # A share of the free memory is not a share of the total, and must not become one.
        ({"kv_cache_config": {"free_gpu_memory_fraction": 0.5}}, {"free_gpu_memory_fraction": 0.5}),
        (
            {"kv_cache_config": {"dtype": "fp8", "tokens_per_block": 64, "max_tokens": 999}},
            {"kv_cache_dtype": "fp8", "block_size": 64, "kv_cache_max_tokens": 999},
        ),
        ({"kv_cache_config": {"enable_block_reuse": False}}, {"enable_prefix_caching": False}),
        (
            {"multimodal_config": {"encoder_cache_max_bytes": "1GiB"}},
            {"encoder_cache_bytes": 2**30},
        ),
        ({"allowed_local_media_path": "", "mm_processor_cache_gb": 0, "media_io_kwargs": {}}, {}),
        (
            {"mm-encoder-tp-mode": "data", "skip_mm_profiling": True, "video_pruning_rate": "0.0"},
            {},
        ),
        ({"allowed_media_domains": "Example.COM."}, {"allowed_media_domains": ("example.com",)}),
        (
            {"allowed_media_domains": ["*.bücher.example", "[0:0::1]"]},
            {"allowed_media_domains": ("*.xn--bcher-kva.example", "::1")},
        ),
        ({"backend": "pytorch", "tp_size": 1, "pp_size": 1, "speculative_config": None}, {}),
    ],
    ids=str,
)
def test_other_spellings_keep_their_meaning(given, meant):
    assert vars(resolve_settings(given)) == vars(Settings()) | meant


@pytest.mark.parametrize(
    "given, message",
    [
        ({"max_model_lenght": 8}, "unknown setting 'max_model_lenght'; .* 'max_model_len'"),
        ({"kv_cache_config": {"enable_blok_reuse": 1}}, "kv_cache_config key .*_block_reuse"),
        ({"enable_block_reuse": True}, "did you mean 'kv_cache_config.enable_block_reuse'"),
        ({"override_generation_config": {"topp": 1}}, "did you mean 'top_p'"),
        ({"override_generation_config": {"top_p": 2}}, "config.top_p must be a number above 0"),
        ({"kv_cache_config": 0.9}, "kv_cache_config must be a mapping, not 0.9"),
        ({"cuda_graph_config": {"batch_sizes": ["a"]}}, "batch_sizes must be a list"),
        ({"max_batch_size": True}, "max_batch_size must be an integer.*, not True"),
        ({"max_model_len": "4,096"}, "max_model_len must be an integer.*, not '4,096'"),
        ({"gpu_memory_utilization": math.nan}, "above 0 and at most 1, not nan"),
        ({"gpu_memory_utilization": 90}, "above 0 and at most 1, not 90"),
        ({"block_size": 24}, "a power of two from 1 to 256, not 24"),
        ({"enforce_eager": 1}, "true or false, not 1"),
        ({"device": "gpu"}, "auto, cpu, cuda or cuda:N, not 'gpu'"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "auto, fp8 or model, not 'fp8_e5m2'"),
        ({"hf_overrides": "{broken"}, "hf_overrides must be a mapping"),
        ({"max_num_seqs": 4, "max_batch_size": 8}, "as max_num_seqs=4 and as max_batch_size=8"),
        ({"enforce_eager": True, "cuda_graph_config": {}}, "enforce_eager is given twice"),
        ({"cuda_graph_config": {"max_batch_size": 8, "batch_sizes": [4]}}, "given twice"),
        ({"pipeline_parallel_size": 2}, "size=2 is not supported: .* in tensor_parallel_size"),
        ({"quantization": "bitsandbytes"}, "fp8 or nvfp4, not .bitsandbytes."),
        ({"limit_mm_per_prompt": {"images": 2}}, "key 'images'; did you mean 'image'"),
        ({"limit_mm_per_prompt": {"image": -1}}, "prompt.image must be an integer of at least 0"),
        ({"limit_mm_per_prompt": {"video": {"count": True}}}, "prompt.video must be an integer"),
        ({"limit_mm_per_prompt": 4}, "limit_mm_per_prompt must be a mapping"),
        ({"allowed_media_domains": ["https://example.com"]}, "host names, such as example.com"),
        ({"allowed_media_domains": ["example.com:80"]}, "host names, such as example.com"),
        ({"media_fetch_timeout": 0}, "media_fetch_timeout must be a number above 0"),
        ({"media_io_kwargs": {"video": {"num_frames": 8}}}, "not supported: every frame"),
        ({"multimodal_config": {"video_pruning_rate": 0.5}}, "not supported: .* not pruned"),
        ({"kv_cache_config": {"host_cache_size": 10**9}}, "not supported: pages are not offloaded"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named_with_its_cause(given, message):
    with pytest.raises(SettingsError, match=message):
        resolve_settings(given)


@pytest.mark.parametrize(
    "given, images, videos",
    [
        ({}, 32, 4),
        ({"limit_mm_per_prompt": {"image": 2}}, 2, 4),
        ({"limit-mm-per-prompt": '{"image": 0, "video": 0, "audio": 1}'}, 0, 0),
        ({"limit_mm_per_prompt": {"video": {"count": 1, "num_frames": 32}}}, 32, 1),
        ({"limit_mm_per_prompt": {"image": {"width": 512, "height": 512}}}, 32, 4),
        ({"limit_mm_per_prompt": {"image": 8}, "language_model_only": True}, 0, 0),
    ],
    ids=str,
)
def test_limits_on_media_take_vllms_forms_and_keep_the_other_default(given, images, videos):
    assert resolve_settings(given).media_limits == {"image": images, "video": videos}


def test_a_key_with_no_effect_is_logged_and_changes_nothing(caplog):
    assert resolve_settings({"moe_config": {"backend": "CUTLASS"}}) == Settings()
    assert "moe_config.backend has no effect here" in caplog.text


def test_resolved_settings_resolve_to_themselves():
    settings = resolve_settings({"max_seq_len": "8K", "override_generation_config": {"top_k": 5}})
    assert resolve_settings(vars(settings)) == settings


def test_the_reference_page_is_up_to_date():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text(encoding="utf-8") == reference.render(), f"run: {reference.COMMAND}"
