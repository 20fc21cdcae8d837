import random

import pytest

from tokenmill.bench import figures
from tokenmill.bench.figures import Measurement
from tokenmill.bench.text import format_memory

# Input, output and cached tokens; submitted, first token, finished.
REQUESTS = [
    Measurement(10, 5, 0, 100.0, 100.5, 102.5),  # 2.5 s in all; 4 more tokens in 2 s
    Measurement(30, 11, 0, 101.0, 103.0, 104.0),  # 3 s in all; 10 more tokens in 1 s
]


def test_performance_follows_the_definitions():
    result = figures.performance(REQUESTS, num_devices=2)
    latencies = result.pop("request_latency_percentiles_ms")

    assert result == pytest.approx(
        {
            "request_throughput_req_s": 0.5,
            "system_output_throughput_tok_s": 4,
            "system_total_throughput_tok_s": 14,
            "total_latency_ms": 4000,
            "avg_request_latency_ms": 2750,
            "output_throughput_per_user_tok_s": (2 + 11 / 3) / 2,
            "output_throughput_per_gpu_tok_s": 2,
        }
    )
    assert (latencies["minimum"], latencies["p50"]) == (2500, 3000)


def test_output_speed_is_a_mean_of_speeds_and_not_one_over_tpot():
    result = figures.streaming_metrics(REQUESTS)

    assert result["avg_ttft_ms"] == pytest.approx(1250)
    assert result["avg_tpot_ms"] == pytest.approx(300)
    assert result["token_output_speed_tok_s"] == pytest.approx(6)
    assert result["ttft_percentiles"]["maximum"] == pytest.approx(2000)
    assert result["tpot_percentiles"]["minimum"] == pytest.approx(100)
    assert result["gen_tps_percentiles"]["maximum"] == pytest.approx(10)


def test_concurrency_is_the_time_weighted_number_of_open_requests():
    assert figures.request_info(REQUESTS) == {
        "num_requests": 2,
        "avg_num_concurrent_requests": 5.5 / 4,
        "avg_input_length": 20,
        "avg_output_length": 8,
    }


def test_single_token_outputs_stay_out_of_the_per_token_figures():
    single = Measurement(10, 1, 0, 100.0, 100.5, 100.5)

    assert figures.streaming_metrics([*REQUESTS, single])["avg_tpot_ms"] == pytest.approx(300)
    alone = figures.streaming_metrics([single])
    assert alone["avg_ttft_ms"] == 500
    assert alone["avg_tpot_ms"] is alone["tpot_percentiles"] is None


@pytest.mark.parametrize(
    "count, percentiles",
    [(1, [1, 1, 1, 1]), (4, [3, 4, 4, 4]), (21, [11, 19, 20, 21]), (200, [101, 181, 191, 199])],
)
def test_percentiles_are_not_interpolated(count, percentiles):
    values = random.Random(0).sample(range(1, count + 1), count)

    assert figures.distribution(values) == {
        "minimum": 1,
        "maximum": count,
        "average": (count + 1) / 2,
        **dict(zip(["p50", "p90", "p95", "p99"], percentiles, strict=True)),
    }


def test_memory_is_shown_in_gib_against_the_budget():
    memory = {"peak_bytes": 3 << 30, "outside_torch_bytes": 1 << 29, "budget_bytes": 4 << 30}

    assert format_memory(memory) == "3.00 GiB in torch + 0.50 outside it, of a budget of 4.00"
    assert format_memory(dict.fromkeys(memory)) == "n/a"
