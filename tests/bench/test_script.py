import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import transformers_baseline
from tests.support.tiny_models import write_tiny_model
from tokenmill.bench.workload import random_requests

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TINY = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_local_experts": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.mark.parametrize(
    "shape, parameters",
    [
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.1-8b-fp8", 8_030_261_248),
        ("llama-4-scout", 107_769_861_120),
        ("llama-4-scout-fp8", 107_769_861_120),
        ("mixtral-8x7b-fp8", 46_702_792_704),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3-30b-a3b-fp8", 30_532_122_624),
    ],
)
def test_the_shapes_have_the_parameters_of_the_real_models(shape, parameters):
    config = AutoConfig.from_pretrained(BENCHMARKS / "shapes" / shape)
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() == parameters


def test_the_baseline_pads_on_the_left_and_counts_only_wanted_tokens(tmp_path, monkeypatch):
    folder = write_tiny_model(tmp_path, eos_token_id=list(range(256)))
    cpu = torch.device("cpu")
    model = transformers_baseline.load(folder, dtype="float32", device=cpu, random_weights=False)
    requests = random_requests([(2, 9), (4, 3)], 256, seed=0)
    clock = type("Clock", (), {"monotonic": iter([10.0, 12.0]).__next__})
    monkeypatch.setattr(transformers_baseline, "time", clock)

    batch = transformers_baseline.left_padded(requests, cpu)
    assert batch["attention_mask"].tolist() == [[0, 0, 1, 1], [1, 1, 1, 1]]
    assert batch["input_ids"][0, 2:].tolist() == requests[0].prompt
    assert transformers_baseline.output_rate(model, requests, batch_size=2) == 6


@pytest.mark.slow
def test_the_gpu_table_runs_on_tiny_shapes_and_carries_on_past_a_failure(tmp_path):
    shapes = shutil.copytree(BENCHMARKS / "shapes", tmp_path / "shapes")
    for path in shapes.glob("*/config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | TINY))
    (shapes / "llama-3.1-8b-fp8" / "hf_quant_config.json").write_text("{")
    rows = ["bf16/*", "fp8/batch-1", "[ni]*4/batch-1", "fp8-block/batch-1", "transformers/*"]
    rows += ["mixtral-fp8/batch-1", "qwen3-moe-nvfp4/64-at-once", "scout-*/batch-1"]
    flags = ["--table", "gpu", "--shapes", shapes, "--max-requests", "2"]

    result = subprocess.run(
        [sys.executable, BENCHMARKS / "run.py", *rows, *flags, "--json", tmp_path / "out.json"],
        capture_output=True,
        text=True,
    )

    saved = json.loads((tmp_path / "out.json").read_text())
    assert [(row["row"], "error" in row) for row in saved] == [
        ("machine", False),
        ("ceilings", False),
        ("bf16/ready, empty cache", False),
        ("bf16/batch-1", False),
        ("bf16/64-at-once", False),
        ("bf16/prefill", False),
        ("bf16/1000-requests", False),
        ("bf16/ready, full cache", False),
        ("fp8/batch-1", True),
        ("fp8-block/batch-1", False),
        ("nvfp4/batch-1", False),
        ("int4/batch-1", False),
        ("mixtral-fp8/batch-1", False),
        ("qwen3-moe-nvfp4/64-at-once", False),
        ("scout-fp8/batch-1", False),
        ("scout-nvfp4/batch-1", False),
        ("transformers/batch-1", False),
        ("transformers/batch-512", False),
    ], result.stderr
    assert result.returncode == 1
    assert "times as fast" in result.stdout


def run_script(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_cost_of_drafts_is_measured_on_tiny_shapes(tmp_path):
    shapes = shutil.copytree(BENCHMARKS / "shapes", tmp_path / "shapes")
    for path in shapes.glob("*/config.json"):
        changes = {"num_hidden_layers": 1 if "eagle3" in path.parent.name else 4}
        changes["draft_vocab_size"] = 128
        path.write_text(json.dumps(json.loads(path.read_text()) | TINY | changes))
    models = shapes / "llama-3.1-8b-fp8", shapes / "llama-3.1-8b-eagle3"
    flags = "--concurrency", "2", "--output-len", "9", "--json", tmp_path / "out.json"

    run_script(BENCHMARKS / "speculation.py", "cost", *models, *flags)

    plain, pinned, adaptive = json.loads((tmp_path / "out.json").read_text())
    assert "0 of 0 drafts" in plain["summary"] and "of 0 drafts" not in pinned["summary"]
    assert adaptive["row"] == "adaptive/2-at-once" and "plain ones" in adaptive["summary"]


@pytest.mark.slow
def test_a_small_model_gets_a_head_whose_gain_is_measured(tmp_path):
    model, head, saved = tmp_path / "model", tmp_path / "head", tmp_path / "out.json"
    sizes = "--layers", "4", "--hidden", "64", "--batch", "2", "--seconds", "5"
    run_script(BENCHMARKS / "small_model.py", BENCHMARKS.parent / "LICENSE", model, *sizes)
    data = "--data", model / "prompts.jsonl", "--max-tokens", "24", "--dtype", "float32"
    run_script("-m", "tokenmill", "train-draft", model, head, *data)
    flags = "--settings", '{"dtype": "float32"}', "--json", saved

    run_script(BENCHMARKS / "speculation.py", "gain", model, head, *flags)

    plain, pinned, *others = json.loads(saved.read_text())
    assert all(each["answers"] == plain["answers"] for each in (pinned, *others))
    reported = json.loads((head / "report.json").read_text())["acceptance_length"]
    assert pinned["acceptance_length"] == pytest.approx(reported, rel=0.05)
