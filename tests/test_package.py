"""The package as users install it."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import load_reference, reference_logits
from tests.support.tiny_models import write_tiny_model

ROOT = Path(__file__).parents[1]
GENERATE = """
from tokenmill import LLM, SamplingParams
with LLM(sys.argv[1], device="cpu", dtype="float32", skip_tokenizer_init=True) as llm:
    (result,) = llm.generate([5, 6, 7], SamplingParams(temperature=0, max_tokens=1))
print(result.outputs[0].token_ids[0])
"""


def check_generates(prelude, tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    command = [sys.executable, "-c", f"import sys\n{prelude}\n{GENERATE}", folder]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert int(finished.stdout) == reference_logits(load_reference(folder), [5, 6, 7])[-1].argmax()


def test_cpu_path_runs_without_triton(tmp_path):
    """S1"""
    check_generates("sys.modules['triton'] = None", tmp_path)


def test_import_starts_nothing():
    """S1"""
    program = """
import threading, psutil, torch
import tokenmill.engine.startup
assert not torch.cuda.is_initialized() and not psutil.Process().children()
assert threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_built_wheel_runs_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, ROOT]
    subprocess.run(install, check=True)

    assert (site / "tokenmill" / "py.typed").is_file()
    prelude = f"sys.path.insert(0, {str(site)!r}); import tokenmill"
    check_generates(f"{prelude}; assert tokenmill.__file__.startswith(sys.path[0])", tmp_path)
