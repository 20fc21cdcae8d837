"""The package as users install it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.engines import load_reference, reference_logits
from tests.support.tiny_llm import write_tiny_chat_model
from tests.support.tiny_models import write_tiny_model

ROOT = Path(__file__).parents[1]
WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
from tokenmill import LLM, SamplingParams
with LLM(sys.argv[1], device="cpu", dtype="float32", skip_tokenizer_init=True) as llm:
    (result,) = llm.generate([5, 6, 7], SamplingParams(temperature=0, max_tokens=1))
print(result.outputs[0].token_ids[0])
"""


def test_cpu_path_runs_without_triton(tmp_path):
    """S1"""
    folder = write_tiny_model(tmp_path / "model")
    command = [sys.executable, "-c", WITHOUT_TRITON, folder]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert int(finished.stdout) == reference_logits(load_reference(folder), [5, 6, 7])[-1].argmax()


def test_import_starts_nothing():
    """S1"""
    program = """
import threading, psutil, torch
import tokenmill.engine.startup
assert not torch.cuda.is_initialized() and not psutil.Process().children()
assert threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_make_leaves_no_environment_of_too_old_a_python(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 12)")
    command = ["make", "run", f"PYTHON=PYTHONPATH=. {sys.executable}"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode and "needs Python 3.11 or newer" in finished.stderr
    assert not (tmp_path / ".venv").exists()


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return finished.stdout


def build_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ".", cwd=ROOT)
    (wheel,) = folder.glob("tokenmill-*.whl")
    return wheel


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [build_wheel, git_url])
def test_installed_command_runs_outside_the_checkout(tmp_path, source):
    """In a new environment, which borrows this one's dependencies."""
    venv.create(tmp_path / "env", with_pip=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    run("env/bin/pip", "install", "--no-deps", source(tmp_path), cwd=tmp_path)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    model = write_tiny_chat_model(tmp_path / "model")
    (tmp_path / "in.jsonl").write_text('{"prompt_token_ids": [5, 6, 7], "max_tokens": 1}')

    origin = run("env/bin/python", "-c", "import tokenmill as t; print(t.__file__)", cwd=tmp_path)
    flags = "--input", "in.jsonl", "--temperature", "0", "--device", "cpu", "--dtype", "float32"
    result = json.loads(run("env/bin/tokenmill", "generate", model, *flags, cwd=tmp_path))

    assert Path(origin.strip()).parent == site / "tokenmill"
    assert (site / "tokenmill" / "py.typed").is_file()
    best = reference_logits(load_reference(model), [5, 6, 7])[-1].argmax().item()
    assert result["outputs"][0]["token_ids"] == [best]
