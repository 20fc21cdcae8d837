"""Every Python block runs alone, as a reader would paste it, and so does every example."""

import re
import runpy
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.docs.pages import ROOT, blocks_in
from tests.docs.recipes import RECIPES
from tests.docs.stand_ins import (
    DEFAULT_URL,
    PORTRAIT,
    SMALL_MODELS,
    hub_names,
    with_small_models,
    write_inputs,
)
from tests.support.marks import slow
from tests.support.servers import serving
from tests.support.tiny_models import GRANITE, SMOLVLM

BLOCKS = [
    block for block in blocks_in("python") if not any(block in each for each in RECIPES.values())
]
IS_SLOW = re.compile(f"{SMOLVLM}|openai|modelopt")
# What each prints.
EXAMPLES = {
    "batch.py": r"(?s)France\?.*Paris.*\n.*Japan\?.*Tokyo.*\n.*Italy\?.*Rome.*\n.*Egypt\?.*Cairo",
    "captions.py": r"^grace_hopper.jpg: .*(woman|man|person|uniform)",
    "streaming.py": r"sky.*blue.*light",
    "structured_output.py": r"Nile', length_km=6650\)\n.*Amazon.*', length_km=6400\)",
    "tool_calls.py": r'^count_stock\(\{"fruit": ?"pears"\}\) -> .*\n.*37',
}


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_block_is_whole_and_has_a_small_model(block):
    """Also for the blocks that are slow to run."""
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", "-"]
    linted = subprocess.run(lint, input=block.text, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout + linted.stderr
    assert hub_names(with_small_models(block.text)) <= SMALL_MODELS


@pytest.mark.parametrize(
    "block", [slow(b) if IS_SLOW.search(b.text) else b for b in BLOCKS], ids=str
)
def test_block_runs(block, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_inputs(tmp_path))
    code = with_small_models(block.text)
    if "import modelopt" in code:
        pytest.importorskip("modelopt")
    with ExitStack() as stack:
        if "OpenAI(" in code or "://" in code:  # it may call only a server of our own
            assert DEFAULT_URL in code
            (model,) = hub_names(code)
            code = code.replace(DEFAULT_URL, stack.enter_context(serving(model, rigged=False)).url)
        (tmp_path / "block.py").write_text(code)
        runpy.run_path("block.py", run_name="__main__")
    assert capsys.readouterr().out.strip() or "print(" not in code


@pytest.fixture
def check_example(monkeypatch, capsys):
    def check(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert re.search(EXAMPLES[name], printed := capsys.readouterr().out), printed

    return check


def test_every_example_is_checked_and_in_the_readme():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == set(EXAMPLES)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\(examples/(\w+\.py)\)", readme)) == set(EXAMPLES)


@pytest.mark.parametrize("name", sorted(set(EXAMPLES) - {"captions.py", "tool_calls.py"}))
def test_example(check_example, name):
    check_example(name)


@pytest.mark.slow
def test_example_of_images(check_example):
    check_example("captions.py", PORTRAIT)


@pytest.mark.slow
def test_example_of_tools(check_example):
    with serving(GRANITE, rigged=False) as server:
        check_example("tool_calls.py", f"{server.url}/v1")
