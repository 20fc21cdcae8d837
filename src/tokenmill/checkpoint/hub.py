"""From a model's name to a local folder, downloading from the Hugging Face Hub if need be."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm.auto import tqdm

from tokenmill.checkpoint.layout import MODELOPT_STATE, NOT_WEIGHTS, SINGLE_FILE, indexed_shards
from tokenmill.config.files import expand_home
from tokenmill.errors import ModelError

# Configs, tokenizers, chat templates and the code that `trust_remote_code` may run.
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py", MODELOPT_STATE]


def locate(model: str, *, revision: str | None, weights: bool) -> Path:
    """The folder `model`, or else a snapshot of the Hub repository of that name."""
    path = expand_home(model)
    if not model:
        raise ModelError("no model was given: name a folder or a Hugging Face repository")
    if _is_folder(path):
        return path
    if model.startswith(("/", ".", "~")) or model.count("/") > 1 or model.endswith(".gguf"):
        raise ModelError(f"model {model!r} is not a folder")

    # Subfolders hold copies in other formats (original/, onnx/), often as large as the model.
    folder = download_files(model, revision, _SMALL_FILES, skip=["*/*"], quiet=True)
    if weights:
        _download_weights(model, folder)
    return folder


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError as error:
        raise ModelError(f"cannot open model {str(path)[:200]!r}: {error.strerror}") from error


def _download_weights(model: str, folder: Path) -> None:
    commit = folder.name  # the branch may have moved since the config was fetched
    shards = indexed_shards(folder)
    if all((folder / name).is_file() for name in shards or [SINGLE_FILE]):
        return
    if shards:
        download_files(model, commit, shards, skip=[], quiet=False)
    else:
        download_files(model, commit, ["*.safetensors"], skip=["*/*", *NOT_WEIGHTS], quiet=False)


def download_files(
    model: str, revision: str | None, patterns: list[str], *, skip: list[str], quiet: bool
) -> Path:
    try:
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=skip,
            tqdm_class=_NoProgress if quiet else None,
        )
    except Exception as error:  # the HTTP library, and so its errors, varies with the version
        raise ModelError(_explain(error, model, revision)) from error
    return Path(folder)


def _explain(error: Exception, model: str, revision: str | None) -> str:
    if isinstance(error, GatedRepoError):
        return (
            f"model {model!r} is gated: accept its terms on the Hugging Face Hub, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, RevisionNotFoundError):
        return f"model {model!r} has no revision {revision!r}"
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return (
            f"model {model!r} is neither a folder nor a repository on the Hugging Face Hub "
            "(a private one needs `hf auth login` or HF_TOKEN)"
        )
    reason = " ".join(str(error.__cause__ or error).split("\n", 1)[0].split())
    if isinstance(error, LocalEntryNotFoundError):
        return (
            f"model {model!r} is not a folder, is not in the local cache, "
            f"and could not be fetched from the Hugging Face Hub: {reason}"
        )
    return f"cannot download model {model!r}: {reason}"


class _NoProgress(tqdm):  # type: ignore[type-arg]
    """Keeps every start from drawing a bar for a few small files that are already cached."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # the Hub client's own addition to tqdm's options
        super().__init__(*args, **{**options, "disable": True})
