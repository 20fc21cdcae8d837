import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny_llm import write_tiny_chat_model

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "serving.py"
SETTINGS = {"device": "cpu", "max_model_len": 128, "kv_cache_memory_bytes": 2**22}

pytestmark = pytest.mark.slow


def run_script(tmp_path, model, *flags):
    sizes = ["--input-len", "4", "--output-len", "24", "--repeats", "2", "--plain-streams", "2"]
    command = [sys.executable, SCRIPT, "--model", model, "--settings", json.dumps(SETTINGS)]
    saved = tmp_path / "out.json"
    result = subprocess.run(
        [*command, *sizes, *flags, "--json", saved], capture_output=True, text=True
    )
    return result, {row["row"]: row for row in json.loads(saved.read_text())}


def test_both_sides_run_the_same_workload_and_are_compared(tmp_path):
    model = write_tiny_chat_model(tmp_path / "model")

    result, rows = run_script(tmp_path, model, "--tokenizer", model, "--concurrency", "1", "4")

    assert result.returncode == 0, result.stdout + result.stderr
    for concurrency in (1, 4):
        engine, server = rows[f"engine/{concurrency}"], rows[f"server/{concurrency}"]
        assert server["input_len"] == engine["input_len"]
        assert server["speed_kept"] == server["output_tok_s"] / engine["output_tok_s"]
        assert server["ttft_added_ms"] == server["ttft_ms"] - engine["ttft_ms"]
        assert len(server["samples"]) == 2 and server["engine_cpu"] > 0
    plain, schema = rows["structured/beside-plain"], rows["structured/beside-schema"]
    assert schema["share_of_beside-plain"] == schema["output_tok_s"] / plain["output_tok_s"]


def test_the_server_is_tried_although_the_engine_failed(tmp_path):
    (tmp_path / "model").mkdir()

    result, rows = run_script(tmp_path, tmp_path / "model", "--concurrency", "1")

    assert result.returncode == 1
    assert [name for name in rows if "error" in rows[name]] == [
        "engine/machine",
        "engine/1",
        "server/ready",
    ]
