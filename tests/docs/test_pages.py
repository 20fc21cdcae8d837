"""What can be checked of the pages without a model."""

import argparse
import json
import re
import runpy
import sys
import tomllib
from inspect import unwrap
from pathlib import Path

import pytest
import typer
import yaml

from tests.docs.pages import (
    BLOCKS,
    PAGES,
    ROOT,
    SHELLS,
    blocks_in,
    commands_of,
    inline_tokens,
    tokenmill_arguments,
    tokens_of,
)
from tests.docs.recipes import RECIPES
from tests.docs.stand_ins import write_settings_files
from tokenmill.cli import bench
from tokenmill.cli.main import app
from tokenmill.cli.serve import spread_lists
from tokenmill.config.settings import Settings

SYSTEM_TOOLS = {"find", "source"}


class ParsedError(Exception):
    """Ends a command that has accepted its arguments."""


@pytest.fixture(scope="module")
def command_line():
    return typer.main.get_command(app)


@pytest.fixture
def parse(command_line, monkeypatch, tmp_path):
    """Goes through the real flags and settings, and stops as the command's own function begins."""
    monkeypatch.chdir(write_settings_files(tmp_path))
    monkeypatch.setattr("tokenmill.cli.options.set_up_logging", lambda verbose: None)
    commands = (*app.registered_commands, *bench.app.registered_commands)
    bodies = {unwrap(command.callback).__code__ for command in commands}

    def stop_at_a_body(frame, event, argument):
        if frame.f_code in bodies:
            raise ParsedError

    def run(arguments):
        tracer = sys.gettrace()
        sys.settrace(stop_at_a_body)
        try:
            with pytest.raises(ParsedError):
                command_line.main(spread_lists(arguments), "tokenmill", standalone_mode=False)
        finally:
            sys.settrace(tracer)

    return run


def parse_by_argparse(monkeypatch, script, arguments):
    def parse_and_stop(parser, *_, parse_args=argparse.ArgumentParser.parse_args):
        parse_args(parser, arguments)
        raise ParsedError

    assert ".parse_args(" in script.read_text(), "it would run in full"
    with monkeypatch.context() as patch, pytest.raises(ParsedError):
        patch.syspath_prepend(script.parent)
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        runpy.run_path(str(script), run_name="__main__")


def parse_by_lm_eval(monkeypatch, arguments):
    from lm_eval._cli import HarnessCLI

    monkeypatch.setattr(sys, "argv", ["lm-eval", *arguments])
    settings = HarnessCLI().parse_args().model_args
    assert settings.pop("pretrained")
    Settings(**settings)


def test_no_block_escapes_by_its_language():
    known = {*SHELLS, "python", "diff", "json", "yaml", "text"}
    assert [str(block) for block in BLOCKS if block.language not in known] == []
    code = re.compile(r"^[ $]*(tokenmill|python|import|from \S+ import) ", re.MULTILINE)
    assert [str(block) for block in blocks_in("text") if code.search(block.text)] == []


@pytest.mark.parametrize("block", blocks_in(*SHELLS), ids=str)
def test_commands_parse(block, parse, monkeypatch):
    commands = list(commands_of(block))
    assert commands
    for command in commands:
        assert not {"&&", "||", ";", "&"} & set(command.words), "put one command on each line"
        if (arguments := tokenmill_arguments(command)) is not None:
            parse(arguments)
            continue
        match command.words:
            case ["python", "-m", "tokenmill.evals", *arguments]:
                parse_by_lm_eval(monkeypatch, arguments)
            case ["python", script, *_] if script.startswith("examples/"):
                assert (ROOT / script).is_file()
            case ["python", script, *arguments]:
                parse_by_argparse(monkeypatch, ROOT / script, arguments)
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case ["pip", *words]:
                project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
                extras = re.findall(r"\w+", "".join(re.findall(r"\[.*?\]", " ".join(words))))
                assert set(extras) <= set(project["optional-dependencies"])
            case ["pytest", *_] if block.heading in RECIPES:
                pass  # test_recipes.py runs them
            case ["pytest", path, *_]:
                assert (ROOT / path).exists()
            case [program, *words]:
                assert program in SYSTEM_TOOLS and "tokenmill" not in words, f"unchecked: {command}"


@pytest.mark.parametrize(
    "flags, message",
    [(["--max-modle-len", "8"], "No such option"), (["--max-model-len", "many"], "max_model_len")],
)
def test_parsing_notices_a_wrong_flag_or_value(parse, flags, message):
    with pytest.raises(Exception, match=message):
        parse(["serve", "MODEL", *flags])


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_sentences_exist_with_their_flags(page, command_line):
    spans = [token.content.split() for token in inline_tokens(page) if token.type == "code_inline"]
    for words in (span[1:] for span in spans if span[:1] == ["tokenmill"]):
        command = command_line
        while hasattr(command, "commands") and words and words[0][0].isalpha():
            command = command.commands[words.pop(0)]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("-")} <= {"--help", *flags}


@pytest.mark.parametrize("block", blocks_in("json"), ids=str)
def test_json_has_an_object_on_each_line(block):
    assert {type(json.loads(line)) for line in block.text.splitlines()} == {dict}


@pytest.mark.parametrize("block", blocks_in("yaml"), ids=str)
def test_yaml_is_accepted_as_settings_or_a_plan(block, parse):
    Path("block.yaml").write_text(block.text)
    flag = "--eplb-config" if "num_slots" in yaml.safe_load(block.text) else "--config"
    parse(["serve", "MODEL", "-tp", "2", flag, "block.yaml"])


def anchors_of(page):
    tokens = tokens_of(page)
    headings = (tokens[at + 1] for at, each in enumerate(tokens) if each.type == "heading_open")
    return {re.sub(r"[^\w -]", "", each.content.lower()).replace(" ", "-") for each in headings}


def links_of(page):
    links = (token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens(page))
    return [link for link in links if link and "://" not in link]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in links_of(page):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0] for link in links_of("README.md")}
    assert set(PAGES) - linked == {"README.md"}
