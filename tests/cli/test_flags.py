import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from tokenmill.cli import generate
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError
from tokenmill.version import __version__

TENSORRT_LLM_FILE = """\
max_batch_size: 64
tensor_parallel_size: 8
print_iter_log: true
cuda_graph_config: null
kv_cache_config:
  free_gpu_memory_fraction: 0.5
  enable_block_reuse: false
"""


@pytest.fixture
def settings_from(tokenmill, monkeypatch):
    """The settings that the model would be loaded with."""

    def run(*flags):
        seen = []

        def load(model, settings):
            seen.append(settings)
            raise ModelError("far enough")

        monkeypatch.setattr(generate, "load", load)
        outcome = tokenmill("generate", "model", "Hello", *flags)
        assert seen, outcome.err
        return seen[0]

    return run


@pytest.mark.parametrize(
    "flags, meant",
    [
        ("", {}),
        ("--max-model-len 32k --dtype=half", {"max_model_len": 32_000, "dtype": "float16"}),
        (
            "--max_num_tokens=64 --max-batch-size 2",
            {"max_num_batched_tokens": 64, "max_num_seqs": 2},
        ),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--disable_kv_cache_reuse", {"enable_prefix_caching": False}),
        ("--trust_remote_code --enable_chunked_prefill --pp_size 1", {"trust_remote_code": True}),
        ("--kv_cache_free_gpu_memory_fraction .5", {"free_gpu_memory_fraction": 0.5}),
        ('--hf-overrides {"rope_theta":5}', {"hf_overrides": {"rope_theta": 5}}),
        ("-tp 1 --revision 1234", {"tensor_parallel_size": 1, "revision": "1234"}),
        ("-dp 4", {"tensor_parallel_size": 4, "enable_attention_dp": True}),
        ('--eplb-config {"num_slots":8}', {"eplb_config": {"num_slots": 8}}),
    ],
)
def test_flags_in_either_spelling(settings_from, flags, meant):
    assert settings_from(*flags.split()) == meant


@pytest.mark.parametrize("flag", ["--config", "--extra_llm_api_options"])
def test_a_flag_beats_the_file_even_with_its_default_value(settings_from, flag):
    Path("llm.yaml").write_text(TENSORRT_LLM_FILE, encoding="utf-16")
    flags = ["--tp_size", 1, "--enable-prefix-caching", "--gpu-memory-utilization", 0.9]
    assert settings_from(flag, "llm.yaml", *flags) == {
        "max_num_seqs": 64,
        "enforce_eager": True,
        "tensor_parallel_size": 1,
        "enable_prefix_caching": True,
        "gpu_memory_utilization": 0.9,
    }


def test_a_size_in_the_file_is_judged_by_the_ranks_of_the_flags(settings_from):
    Path("plan.yaml").write_text("num_slots: 40")
    Path("llm.yaml").write_text(
        "moe_expert_parallel_size: 8\nmoe_config: {load_balancer: plan.yaml}"
    )
    assert settings_from("--config", "llm.yaml", "--tp", 8) == {
        "tensor_parallel_size": 8,
        "enable_expert_parallel": True,
        "eplb_config": {"num_slots": 40, "layer_updates_per_iter": 0},
    }


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("Hi --temperature -1", "temperature must be a number from 0 to 1000, not -1"),
        ("Hi --top-p nan", "top_p must be a number above 0"),
        ("Hi --max-tokens many", "max_tokens must be an integer of at least 1, not 'many'"),
        ("Hi --max-tokens 1 --max_tokens 2", "max_tokens is given twice"),
        ("Hi --max-num-seqs 1 --max_batch_size 2", "max_num_seqs is given twice"),
        ("Hi --enforce-eager --no-enforce-eager", "enforce_eager is given twice"),
        ("Hi --tp_size 8 --ep_size 4", "moe_expert_parallel_size=4 is not supported"),
        ("Hi --eplb-config absent.yaml", "absent.yaml: No such file"),
        ("Hi --eplb-config {num_slots:8}", "eplb_config, line 1: not valid JSON at column 2"),
        ("Hi --config absent.yaml", "cannot read absent.yaml"),
        ("Hi --config typo.yaml", "typo.yaml: unknown setting 'dtpye'; did you mean 'dtype'?"),
        ("Hi --config a.yaml --extra_llm_api_options b.yaml", "give one settings file"),
        ("Hi --input prompts.txt", "a prompt or --input, not both"),
        ("Hi --resume", "need --output FILE"),
        ("Hi --logprobs 2", "add --output FILE"),
        ("Hi --output absent/out.jsonl", "cannot write absent/out.jsonl"),
        ("Hi --output .", "cannot write ."),
        ("--input absent.txt", "cannot read absent.txt"),
        ("", "the prompt is empty"),
    ],
)
def test_a_mistake_is_one_line_before_the_model_loads(tokenmill, monkeypatch, arguments, message):
    monkeypatch.delattr(generate, "load")
    Path("typo.yaml").write_text("dtpye: half")
    code, out, err = tokenmill("generate", "model", *arguments.split())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--chat-template ~no-such-user/chat.jinja", "cannot read ~no-such-user/chat.jinja"),
        ("--config typo.yaml", "did you mean 'enable_auto_tool_choice'?"),
    ],
)
def test_a_mistake_in_the_servers_own_settings_is_one_line(tokenmill, flags, message):
    Path("typo.yaml").write_text("enable_auto_tool_choise: true")
    code, _, err = tokenmill("serve", "./absent", "--port", 0, *flags.split())
    assert (code, err.count("\n")) == (1, 1)
    assert message in err


def test_a_model_in_an_unknown_users_home_is_one_line(tokenmill):
    code, out, err = tokenmill("generate", "~no-such-user/m", "hi")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "'~no-such-user/m' is not a folder" in err


def test_a_missing_prompt_is_not_awaited_from_a_terminal(tokenmill):
    assert "no prompt" in tokenmill("generate", "model", typed=True).err


def test_an_unknown_flag_suggests_the_nearest(tokenmill):
    code, _, err = tokenmill("generate", "model", "Hi", "--max_model_lenght", 8)
    assert code == 2
    assert "--max-model-len" in err.replace("--max-model-lenght", "")


def test_a_flag_with_no_effect_says_so_once(tokenmill):
    err = tokenmill("generate", "model", "--stream_interval", 4).err
    assert err.count("warning: stream_interval has no effect here") == 1


def test_control_characters_in_a_message_do_not_reach_the_terminal(tokenmill):
    err = tokenmill("generate", "model", "--input", "[red]\x1b[2J").err
    assert r"cannot read [red]\x1b[2J" in err


def test_help_shows_every_usable_setting_in_full(tokenmill):
    words = tokenmill("generate", "--help").out.split()
    hidden = {
        field.name for field in fields(Settings) if f"--{field.name.replace('_', '-')}" not in words
    }
    assert not hidden


def test_version_is_the_packages(tokenmill):
    assert tokenmill("--version") == (0, f"tokenmill {__version__}\n", "")


EVERY_HELP = """
import contextlib, sys, typer
from tokenmill.cli.main import app, main

def show_help(command, *words):
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
    for name, inner in getattr(command, "commands", {}).items():
        show_help(inner, *words, name)

show_help(typer.main.get_command(app))
print(*sys.modules, file=sys.stderr)
"""


def test_no_commands_help_imports_anything_heavy():
    """S1"""
    command = [sys.executable, "-c", EVERY_HELP]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(done.stderr.split())
    for flag in ("--temperature", "--calibration", "--regenerate", "--num-slots", "--request-rate"):
        assert flag in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "triton", "matplotlib", "lm_eval"}
    assert not imported & {"aiohttp", "fastapi", "httpx", "starlette", "uvicorn", "msgspec"}
