"""The model that a head is trained for."""

import hashlib
import json
from dataclasses import replace

from tokenmill.checkpoint.hub import locate
from tokenmill.checkpoint.json_files import read_json
from tokenmill.checkpoint.layout import weight_files
from tokenmill.config.settings import Settings
from tokenmill.engine.startup import Startup
from tokenmill.errors import ModelError
from tokenmill.runner.timing import PhaseTimer
from tokenmill.tools.corpus import require_tokenizer

_PROBES = 64
_PROBE_BYTES = 1 << 16


class Target:
    """Making one checks all that can be known without the weights."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.folder = locate(name, revision=settings.revision, weights=False)
        if (self.folder / "config.json").is_file():  # else that is the fault to name
            require_tokenizer(self.folder)
        # Greedy means the likeliest token, so a checkpoint's repetition penalty must stay out.
        self.settings = replace(
            settings, language_model_only=True, generation_config="none", model_impl="native"
        )
        self._startup = startup = Startup(name, self.settings, PhaseTimer())
        assert startup.tokenizer is not None
        self.tokenizer, self.eos_ids = startup.tokenizer, startup.traits.eos_ids
        self.config, self.device = startup.config.get_text_config(), startup.device

    def download(self) -> None:
        self._startup.download()

    def digest(self) -> str:
        """Of the config and samples of the weights: enough to tell two fine-tunes apart."""
        config = read_json(self.folder / "config.json")
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        for path in weight_files(self.folder):
            try:
                with path.open("rb") as file:
                    size = path.stat().st_size
                    for start in range(0, size, max(size // _PROBES, _PROBE_BYTES)):
                        file.seek(start)
                        digest.update(file.read(_PROBE_BYTES))
            except OSError as error:
                raise ModelError(f"cannot read {path}: {error.strerror}") from None
        return digest.hexdigest()
