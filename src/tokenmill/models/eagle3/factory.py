"""From `speculative_config` to a head with its weights in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from transformers import PreTrainedConfig

from tokenmill.checkpoint.hub import download_files, locate
from tokenmill.checkpoint.pickled import PICKLED_FILE, PickledTensors
from tokenmill.checkpoint.reader import CheckpointReader, RandomReader
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.config.files import expand_home
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError, SettingsError
from tokenmill.layers.attention import Heads
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.eagle3.config import read_head_config
from tokenmill.models.eagle3.head import Eagle3Head
from tokenmill.quant.description import Quantization
from tokenmill.quant.readers import read_quantization


class HeadFactory:
    """Making one runs the checks that need no weights."""

    def __init__(self, target: PreTrainedConfig, settings: Settings) -> None:
        speculation = settings.speculation
        assert speculation is not None and speculation.model is not None
        self._name, self._wanted = speculation.model, speculation.quantization
        self._settings = settings
        with self._naming_the_head():
            self.folder = folder = locate(self._name, revision=speculation.revision, weights=False)
            taps = speculation.eagle3_layers_to_capture
            self.config = read_head_config(folder, target.get_text_config(), taps)
            as_stored = replace(settings, quantization=None, kv_cache_dtype="model")
            self._stored = read_quantization(folder, self.config.quantization, as_stored)
        if not settings.enable_attention_dp:
            self._check_split(settings.tensor_parallel_size)

    def download(self) -> None:
        """Safetensors if there are any, as many heads have both."""
        if self._settings.load_format == "dummy" or self.folder == expand_home(self._name):
            return
        with self._naming_the_head():
            locate(self._name, revision=self.folder.name, weights=True)
            if not self._has_safetensors():
                download_files(self._name, self.folder.name, [PICKLED_FILE], skip=[], quiet=False)

    def build(self, target: CausalLM) -> Eagle3Head:
        like, ranks = target.embed_tokens.weight, target.embed_tokens.ranks
        quantization = self._quantization(on_gpu=like.is_cuda)
        with self._naming_the_head():
            if self._settings.load_format == "dummy":
                random = RandomReader(like.device, like.dtype, (self._settings.seed or 0) + 1)
                return Eagle3Head(self.config, Weights(random, quantization, ranks=ranks), target)
            is_pickled = (self.folder / PICKLED_FILE).is_file() and not self._has_safetensors()
            with (PickledTensors if is_pickled else TensorFiles)(self.folder) as files:
                reader = CheckpointReader(files, like.device, like.dtype, lambda _: None)
                head = Eagle3Head(self.config, Weights(reader, quantization, ranks=ranks), target)
                reader.check_all_read()
                return head

    def _quantization(self, *, on_gpu: bool) -> Quantization:
        """Reading the head is most of what a draft costs, so its output layer shrinks too."""
        if self._stored.rules or self._wanted == "none" or (self._wanted == "auto" and not on_gpu):
            return self._stored
        wanted = "fp8" if self._wanted == "auto" else self._wanted
        return replace(self._stored, on_load=wanted, spares_output=False)

    def _has_safetensors(self) -> bool:
        return any(self.folder.glob("*.safetensors"))

    def _check_split(self, ranks: int) -> None:
        heads, inner = Heads.from_config(self.config.layer), self.config.inner_size
        if inner % ranks or not heads.can_be_shared(ranks):
            raise SettingsError(
                f"tensor_parallel_size is {ranks}, but the draft head {self._name!r} has "
                f"{heads.query} query heads, {heads.kv} KV heads and an MLP of {inner}, which "
                "cannot all be shared evenly"
            )

    @contextmanager
    def _naming_the_head(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            raise ModelError(f"cannot use the draft head {self._name!r}: {error}") from error
