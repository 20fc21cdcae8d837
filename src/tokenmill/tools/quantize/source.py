"""The model to be quantized, and the files that go with it."""

import logging
from fnmatch import fnmatch
from pathlib import Path

from tokenmill.checkpoint.config import load_config
from tokenmill.checkpoint.hub import download_files, locate
from tokenmill.checkpoint.json_files import read_json
from tokenmill.config.files import expand_home
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError
from tokenmill.models.factory import check_supported
from tokenmill.quant.readers import OWN_FILES

logger = logging.getLogger(__name__)

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_TEMPLATES = "additional_chat_templates/*.jinja"
_PAPERS = ["*.md", "LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "[Nn]otice*", "COPYING*", "USE_*"]
_COMPANIONS = ["*.json", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.txt", "*.py"]
# These describe weights that are not carried over.
_STALE = ["config.json", "*.index.json", "params.json", "adapter_config.json", ".*"]


class Source:
    """Making one checks all that can be known without the weights."""

    def __init__(self, model: str, settings: Settings) -> None:
        self._model = model
        self.folder = folder = locate(model, revision=settings.revision, weights=False)
        self.config = load_config(
            folder, overrides=None, trust_remote_code=settings.trust_remote_code
        )
        self.text_config = self.config.get_text_config()
        self.config_json = read_json(folder / "config.json")
        parts = self.config_json, self.config_json.get("text_config") or {}
        keys = [key for part in parts for key in _QUANTIZATION_KEYS if part.get(key)]
        signs = [f"{key} in config.json" for key in keys]
        signs += [name for name in OWN_FILES if (folder / name).exists()]
        if signs:
            raise ModelError(
                f"{model} is already quantized (it has {signs[0]}); start from the original model"
            )
        check_supported(self.config)

    def download(self) -> None:
        if self.folder == expand_home(self._model):
            return
        commit = self.folder.name
        locate(self._model, revision=commit, weights=True)
        try:
            download_files(self._model, commit, [*_PAPERS, _TEMPLATES], skip=[], quiet=True)
        except ModelError as error:
            logger.warning("the model's licence and card may be left out: %s", error)

    def companions(self) -> list[Path]:
        """The tokenizer, chat templates, processors, generation config, licence and the like."""

        def matches(path: Path, patterns: list[str]) -> bool:
            return any(fnmatch(path.name, pattern) for pattern in patterns)

        return [
            path
            for path in sorted([*self.folder.iterdir(), *self.folder.glob(_TEMPLATES)])
            if path.is_file() and matches(path, _COMPANIONS + _PAPERS) and not matches(path, _STALE)
        ]
