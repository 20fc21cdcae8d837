import json
import re

import pytest

from tests.support.tiny_models import write_tiny_model
from tokenmill.bench import ceilings

LABELS = {
    "Request Throughput (req/sec)": "performance.request_throughput_req_s",
    "Total Output Throughput (tokens/sec)": "performance.system_output_throughput_tok_s",
    "Total Token Throughput (tokens/sec)": "performance.system_total_throughput_tok_s",
    "Total Latency (ms)": "performance.total_latency_ms",
    "Average request latency (ms)": "performance.avg_request_latency_ms",
    "Per User Output Throughput [w/ ctx] (tps/user)": (
        "performance.output_throughput_per_user_tok_s"
    ),
    "Per GPU Output Throughput (tps/gpu)": "performance.output_throughput_per_gpu_tok_s",
    "Average time-to-first-token [TTFT] (ms)": "streaming_metrics.avg_ttft_ms",
    "Average time-per-output-token [TPOT] (ms)": "streaming_metrics.avg_tpot_ms",
    "Per User Output Speed (tps/user)": "streaming_metrics.token_output_speed_tok_s",
    "[Latency] P90    ": "performance.request_latency_percentiles_ms.p90",
    "[TTFT] MINIMUM": "streaming_metrics.ttft_percentiles.minimum",
    "[TPOT] AVERAGE": "streaming_metrics.tpot_percentiles.average",
    "[GTPS] P99    ": "streaming_metrics.gen_tps_percentiles.p99",
}
GOOD_LINE = '{"input_ids": [1, 2, 3], "output_tokens": 2}\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def bench(tokenmill, monkeypatch):
    monkeypatch.setattr(ceilings, "CPU_READ_BYTES", 1 << 20)

    def run(command, model, flags):
        return tokenmill("bench", command, model, "--device", "cpu", *flags.split())

    return run


def test_throughput_prints_and_saves_the_same_figures(bench, model, tmp_path):
    flags = "--input-len 40 --output-len 5 --num_requests 6 --max_batch_size 4 --top-p 0.9"
    code, out, err = bench("throughput", model, f"{flags} --report_json report.json")

    assert code == 0, err
    report = json.loads((tmp_path / "report.json").read_text())
    for label, path in LABELS.items():
        value = report
        for key in path.split("."):
            value = value[key]
        assert re.search(f"^{re.escape(label)}: +{value:.4f}$", out, re.MULTILINE), label
    speed, limit = report["performance"], report["limit"]
    milliseconds = speed["total_latency_ms"]
    assert speed["system_output_throughput_tok_s"] * milliseconds == pytest.approx(30_000)
    assert speed["system_total_throughput_tok_s"] * milliseconds == pytest.approx(270_000)
    assert limit["share"] == pytest.approx(max(limit["bounds_ms"].values()) / milliseconds)
    assert report["world_info"]["max_batch_size"] == 4
    assert report["request_info"]["concurrency"] == 6
    assert re.search(r"Prefix cache hit rate: +0\.0%", out)  # B1


def test_latency_runs_a_dataset_one_request_at_a_time(bench, model, tmp_path):
    line = json.dumps({"task_id": 0, "input_ids": list(range(40)), "output_tokens": 1})
    (tmp_path / "data.jsonl").write_text(f"{line}\r\n" * 2, encoding="utf-16")

    code, out, err = bench("latency", model, "--dataset data.jsonl --report-json report.json")

    assert code == 0, err
    assert json.loads((tmp_path / "report.json").read_text())["request_info"]["concurrency"] == 1
    assert re.search(r"Prefix cache hit rate: +40\.0%", out)  # one page of 32, of 80 tokens
    assert re.search(r"\[TPOT\] \(ms\): +n/a", out)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--dataset bad.jsonl", "bad.jsonl, line 40"),
        ("--dataset absent.jsonl", "cannot read absent.jsonl"),
        ("--dataset good.jsonl --input-len 5", "--dataset sets the lengths"),
        ("--dataset good.jsonl --report-json link.json", "would overwrite good.jsonl"),
        ("--config options.yaml --report-json options.yaml", "would overwrite options.yaml"),
        ("--report-json absent/report.json", "cannot write absent/report.json"),
        ("--report-json .", "cannot write ."),
        ("--concurrency 0", "--concurrency must be"),
        ("--temperature -1", "temperature"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_looked_for(bench, tmp_path, flags, message):
    (tmp_path / "good.jsonl").write_text(GOOD_LINE)
    (tmp_path / "link.json").symlink_to("good.jsonl")
    (tmp_path / "bad.jsonl").write_text(GOOD_LINE * 39 + "{}\n")
    (tmp_path / "options.yaml").write_text("max_num_seqs: 4\n")

    code, _, err = bench("throughput", tmp_path / "no-model", flags)

    assert code == 1
    assert message in err and err.count("\n") == 1
    assert (tmp_path / "good.jsonl").read_text() == GOOD_LINE


def test_a_failed_run_leaves_reports_as_they_were(bench, tmp_path):
    (tmp_path / "old.json").write_text("{}")
    for name in ("old.json", "new.json"):
        assert bench("latency", tmp_path / "no-model", f"--report-json {name}")[0] == 1

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "{}"}
