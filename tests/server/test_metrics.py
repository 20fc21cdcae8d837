import pytest

from tests.support.servers import wait_until

SHARED = """
num_requests_running num_requests_waiting prompt_tokens_total generation_tokens_total
request_success_total time_to_first_token_seconds_bucket e2e_request_latency_seconds_bucket
request_queue_time_seconds_bucket request_prefill_time_seconds_bucket
request_decode_time_seconds_bucket time_per_output_token_seconds_bucket
"""
VLLM = """
kv_cache_usage_perc gpu_cache_usage_perc prefix_cache_queries_total prefix_cache_hits_total
inter_token_latency_seconds_bucket request_time_per_output_token_seconds_bucket
request_prompt_tokens_bucket request_generation_tokens_bucket num_preemptions_total
"""
TRTLLM = "kv_cache_utilization kv_cache_hit_rate"


@pytest.mark.parametrize(
    "path, prefix, names",
    [("/metrics", "vllm:", SHARED + VLLM), ("/prometheus/metrics", "trtllm_", SHARED + TRTLLM)],
    ids=["vllm", "trtllm"],
)
def test_dashboards_find_their_names(server, path, prefix, names):
    samples = server.samples(path)
    labelled = {each.name for each in samples if each.labels.get("model_name") == server.name}
    assert labelled >= {prefix + name for name in names.split()}


def test_the_counters_agree_with_usage(server):
    def read():
        wait_until(server.is_idle)
        return {
            each.name.removeprefix("vllm:") + each.labels.get("finished_reason", ""): each.value
            for each in server.samples()
        }

    before = read()
    prompt = list(range(100, 170))
    replies = [
        server.complete(prompt, max_tokens=5, ignore_eos=True),
        server.complete(prompt, stop="at", cache_salt="say:the cat sat on the mat"),
        server.complete(prompt, max_tokens=3, ignore_eos=True, n=2),
    ]
    gained = {name: value - before[name] for name, value in read().items()}
    generated = sum(reply["usage"]["completion_tokens"] for reply in replies)
    assert gained["generation_tokens_total"] == gained["request_generation_tokens_sum"] == generated
    assert gained["prompt_tokens_total"] == gained["request_prompt_tokens_sum"] == 3 * 70
    assert (gained["request_success_totallength"], gained["request_success_totalstop"]) == (3, 1)
    assert gained["time_to_first_token_seconds_count"] == 4
    assert gained["inter_token_latency_seconds_count"] == generated - 4
    assert (gained["prefix_cache_queries_total"], gained["prefix_cache_hits_total"]) == (280, 128)
    parts = [gained[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode")]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(gained["e2e_request_latency_seconds_sum"])


def test_health_generate_runs_the_model(server):
    before = server.metric("generation_tokens_total")
    assert server.http.get("/health_generate").status_code == 200
    assert server.metric("generation_tokens_total") == before + 1
