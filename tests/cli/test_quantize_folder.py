"""`tokenmill quantize` leaves a whole folder or none, and destroys nothing unasked."""

import errno
import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.tiny_models import write_tiny_model
from tokenmill.tools.quantize import shards


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("template"))


@pytest.fixture
def quantize(tokenmill, template):
    """Runs in a folder that holds the source `models/base`, and another model `old`."""
    shutil.copytree(template, "models/base")
    shutil.copytree(template, "old")
    Path("old/README.md").write_text("an earlier model")

    def run(out, *flags, model="models/base"):
        flags = "--format", "fp8", "--device", "cpu", "--no-quality", *flags
        return tokenmill("quantize", model, out, *flags)

    return run


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def is_quantized(folder):
    return "compressed-tensors" in Path(folder, "config.json").read_text()


def after_each_shard(monkeypatch, action):
    save = shards.save_file
    monkeypatch.setattr(shards, "save_file", lambda *a, **options: (save(*a, **options), action()))


@pytest.mark.parametrize("out", ["new", "a/b/new", "empty", "link", "models/base/fp8"])
def test_it_writes_to_a_new_or_empty_folder(quantize, out):
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    assert quantize(out).code == 0 and is_quantized(out)
    assert Path(out).stat().st_mode == Path("models").stat().st_mode
    assert quantize(out, "--overwrite").code == 0
    assert Path("link").is_symlink() and not list(Path().rglob("*partial*"))


def test_a_model_is_replaced_only_when_asked_and_then_whole(quantize):
    before = everything()
    assert "--overwrite replaces it" in quantize("old").errors[0] and everything() == before
    assert quantize("old", "--overwrite").code == 0
    assert is_quantized("old") and not Path("old/README.md").exists()


@pytest.mark.parametrize(
    "out, model, flags, message",
    [
        ("models/base", "models/base", "", "would destroy models/base"),
        ("models/base/../base/", "models/base", "", "would destroy models/base"),
        ("link", "models/base", "", "would destroy models/base"),
        ("models/base", "link", "", "would destroy link"),
        ("models", "models/base", "", "would destroy models/base"),
        ("old", "links", "", "would destroy links/"),
        ("old", "models/base", "--calibration old/README.md", "would destroy old/README.md"),
        ("notes", "models/base", "", "is not a model"),
        ("run", "models/base", "", "holds step-100/ besides a model"),
        ("old/README.md", "models/base", "", "it is a file"),
        ("old/README.md/new", "models/base", "", "lies below one"),
        ("x" * 300, "models/base", "", "File name too long"),
        (".", "absent", "", "is the current folder"),
    ],
)
def test_some_things_are_never_replaced(quantize, out, model, flags, message):
    Path("link").symlink_to("models/base")
    Path("links").mkdir()
    for path in Path("old").iterdir():
        Path("links", path.name).symlink_to(path.resolve())
    Path("notes").mkdir()
    Path("notes/config.json").write_text('{"theme": "dark"}')
    (shutil.copytree("old", Path("run")) / "step-100").mkdir()
    before = everything()
    result = quantize(out, "--overwrite", *flags.split(), model=model)
    assert result.code == 1 and message in result.errors[0] and everything() == before


@pytest.mark.parametrize("out", ["old", "a/new"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_everything_as_it_was(quantize, monkeypatch, number, out):
    before = everything()
    after_each_shard(monkeypatch, lambda: signal.raise_signal(number))
    assert quantize(out, "--overwrite").code == 128 + number and everything() == before


def test_a_failed_write_leaves_everything_as_it_was(quantize):
    before, limits = everything(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # as a full disk does
    try:
        result = quantize("old", "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.errors[0].startswith("error: cannot write old: File too large")
    assert everything() == before


def test_too_small_a_disk_is_refused_before_the_work(quantize, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "its disk has 0 MB free" in quantize("new").errors[0]


def test_the_old_model_returns_if_the_new_cannot_take_its_place(quantize, monkeypatch):
    before, rename = everything(), Path.rename

    def failing_rename(path, target):
        if path.name == "new":
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing_rename)
    assert quantize("old", "--overwrite").code == 1 and everything() == before


def test_a_model_that_appears_meanwhile_is_kept(quantize, monkeypatch):
    after_each_shard(monkeypatch, lambda: shutil.copytree("old", "new"))
    assert "already holds a model" in quantize("new").errors[0] and not is_quantized("new")
