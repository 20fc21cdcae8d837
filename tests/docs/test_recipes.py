"""CONTRIBUTING.md's recipes work, in a copy of the project."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import SHELLS, blocks_in, commands_of
from tests.docs.recipes import RECIPES, copy_project, follow

STEPS = [block for blocks in RECIPES.values() for block in blocks]
CHECKS = [command for block in STEPS if block.language in SHELLS for command in commands_of(block)]


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    project = copy_project(tmp_path_factory.mktemp("project"))
    return project, follow(STEPS, project)


def run_in(project, *words):
    environment = os.environ | {"PYTHONPATH": str(project / "src")}
    finished = subprocess.run(
        [sys.executable, "-m", *words], cwd=project, env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr[-3000:]
    return finished.stdout


def test_every_diff_belongs_to_a_recipe():
    assert [str(block) for block in blocks_in("diff") if block not in STEPS] == []


def test_the_recipes_code_is_in_the_projects_style(followed):
    project, written = followed
    assert {path.relative_to(project).parts[2] for path in written} >= {
        "models",
        "quant",
        "kernels",
    }
    run_in(project, "ruff", "check", *written)
    run_in(project, "ruff", "format", "--diff", *written)


@pytest.mark.slow
def test_the_recipes_code_is_well_typed(followed):
    assert "Success" in run_in(followed[0], "mypy")


def test_the_recipes_quick_tests_pass(followed):
    """In one process, as starting it takes longer than they do."""
    quick = [check.words for check in CHECKS if "test_compile" not in str(check)]
    files, keywords = [words[1] for words in quick], [Path(words[-1]).stem for words in quick]
    report = run_in(followed[0], "pytest", *files, "-k", " or ".join(keywords), "-rp")
    assert [file for file in files if f"PASSED {file}" not in report] == []


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_the_recipes_commands_pass_as_typed(followed, check):
    assert " passed" in run_in(followed[0], *check.words)
