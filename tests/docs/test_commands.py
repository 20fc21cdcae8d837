"""Every `tokenmill` command in the pages runs, in a process of its own, unless it is excused here.

The commands of a block share a folder, so one may read what an earlier one wrote.
"""

import re
import subprocess
from contextlib import ExitStack

import pytest

from tests.docs.pages import SHELLS, blocks_in, commands_of, tokenmill_arguments
from tests.docs.stand_ins import (
    DEFAULT_URL,
    SMALL_MODELS,
    hub_names,
    with_small_models,
    write_inputs,
    write_random_model,
)
from tests.support.servers import TOKENMILL, serving
from tests.support.tiny_models import GRANITE, SMOLLM, SMOLVLM

ONLY_PARSED = {
    r"(-tp|--tensor-parallel-size) \d": "needs that many GPUs",
    r"benchmarks/shapes/": "has billions of weights, if random ones",
    r"Qwen3-8B-AWQ": "has no small twin",
    r"^tokenmill eval (?!.*--dataset-path)": "downloads a data set",
}
# Their workloads would take a real model on a CPU from minutes to hours.
ON_RANDOM_WEIGHTS = re.compile(r"tokenmill (bench|eval|train-draft)|HEAD")
PATIENCE_S = 900


def runnable(block):
    return [
        command
        for command in commands_of(block)
        if tokenmill_arguments(command) is not None
        and not any(re.search(pattern, str(command)) for pattern in ONLY_PARSED)
    ]


BLOCKS = [block for block in blocks_in(*SHELLS) if runnable(block)]


def test_each_command_has_a_small_model_or_an_excuse():
    commands = [str(command) for block in BLOCKS for command in runnable(block)]
    assert hub_names(with_small_models("\n".join(commands))) == SMALL_MODELS


def test_each_excuse_is_used():
    commands = [str(command) for block in blocks_in(*SHELLS) for command in commands_of(block)]
    assert [p for p in ONLY_PARSED if not any(re.search(p, each) for each in commands)] == []


def choose_model(block, folder):
    """What the block calls MODEL."""
    sees = "--image" in block.text
    if ON_RANDOM_WEIGHTS.search(block.text):
        return str(write_random_model(folder / "random", sees=sees))
    return SMOLVLM if sees else GRANITE if "--eplb-config" in block.text else SMOLLM


def fill_in(arguments, model):
    """A page's URL of an image becomes the file of that name."""
    words = (model if word == "MODEL" else word for word in arguments)
    return [with_small_models(word).removeprefix("https://example.com/") for word in words]


def aimed_at(url, arguments):
    if DEFAULT_URL in arguments:
        return [url if word == DEFAULT_URL else word for word in arguments]
    return [*arguments, "--base-url", url]


def check_serves(arguments):
    with serving(*arguments, rigged=False) as server:
        assert server.chat(max_tokens=4)["usage"]["completion_tokens"] > 0
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 0, server.log


def check_succeeds(arguments, typed, folder):
    before = set(folder.iterdir())
    finished = subprocess.run(
        [*TOKENMILL, *arguments], input=typed, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert finished.returncode == 0, f"{arguments}: {finished.stderr[-3000:]}"
    assert finished.stdout or set(folder.iterdir()) > before, f"{arguments} gave nothing"


@pytest.mark.slow
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_commands_run(block, tmp_path, monkeypatch):
    monkeypatch.chdir(write_inputs(tmp_path))
    model, loaded_server = choose_model(block, tmp_path), None
    with ExitStack() as stack:
        for command in runnable(block):
            arguments = fill_in(tokenmill_arguments(command), model)
            if arguments[0] == "serve":
                check_serves(arguments[1:])
                continue
            if arguments[:2] == ["bench", "serve"]:
                loaded_server = loaded_server or stack.enter_context(serving(model, rigged=False))
                arguments = aimed_at(loaded_server.url, arguments)
            typed = (tmp_path / command.piped_from).read_text() if command.piped_from else "Hello\n"
            check_succeeds(arguments, typed, tmp_path)
