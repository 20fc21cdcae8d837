"""transformers' model of a checkpoint, in main memory."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from tokenmill.checkpoint.reader import PLAIN_FLOATS
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.errors import ModelError, SettingsError, TokenmillError
from tokenmill.quant.description import Quantization
from tokenmill.runner.memory import gib, is_out_of_memory
from tokenmill.tools.verify.decoding import decode_checkpoint

# Its faster attentions leave out soft caps and sinks.
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}


def load_stock(
    folder: Path,
    config: PreTrainedConfig,
    quantization: Quantization,
    served: torch.dtype,
    trust_remote_code: bool,
) -> tuple[Any, list[str]]:
    """-> the model, and the weights that it did not find. Those are NaN, to show if they count."""
    with TensorFiles(folder) as files, blaming_transformers("load"):
        hollow = _hollow_model(config, trust_remote_code)
        dtype = served if quantization.rules else _holding_dtype(files, served)
        _check_room(hollow, dtype)
        tensors = None
        if quantization.rules:
            is_llama4 = config.get_text_config().model_type == "llama4_text"
            tensors = decode_checkpoint(files, quantization, dtype, inputs_first=is_llama4)
        model, found = type(hollow).from_pretrained(
            None if tensors else folder,
            config=hollow.config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            **_PLAIN,
        )
    model.eval().requires_grad_(False)
    _take_computed_buffers(model, hollow)
    missing = sorted(set(found["missing_keys"]) & dict(model.named_parameters()).keys())
    for name in missing:
        model.get_parameter(name).fill_(math.nan)
    return model, missing


@contextmanager
def blaming_transformers(task: str) -> Iterator[None]:
    """It also keeps its advice and its progress bars to itself."""
    log, had_bars = transformers.logging, transformers.logging.is_progress_bar_enabled()
    level = log.get_verbosity()
    log.set_verbosity(logging.ERROR)
    log.disable_progress_bar()
    try:
        yield
    except TokenmillError:
        raise
    except Exception as error:
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise SettingsError(
                f"transformers lacks the memory to {task} this model; a smaller --length needs less"
            ) from None
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise ModelError(
            f"there is nothing to compare with, as transformers {transformers.__version__} "
            f"cannot {task} this model ({reason})"
        ) from error
    finally:
        log.set_verbosity(level)
        if had_bars:
            log.enable_progress_bar()


def _hollow_model(config: PreTrainedConfig, trust_remote_code: bool) -> Any:
    """In float32, with buffers but no weights."""
    config = deepcopy(config)
    for part in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    is_text = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not is_text
    auto: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with register_module_parameter_registration_hook(_emptied):
        return auto.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)


def _emptied(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
    return weight if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)


def _take_computed_buffers(model: nn.Module, hollow: nn.Module) -> None:
    """A model that is held in 16 bits has rounded them, as with Gemma's scale of embeddings."""
    stored = hollow.state_dict().keys()
    for name, buffer in hollow.named_buffers():
        if name not in stored and not buffer.is_meta:
            model.get_buffer(name).data = buffer


def _holding_dtype(files: TensorFiles, served: torch.dtype) -> torch.dtype:
    """As stored. Where that varies, nothing is rounded that the engine has kept."""
    counts = Counter[torch.dtype]()
    for name in files.names:
        if files.dtype(name) in PLAIN_FLOATS:
            counts[files.dtype(name)] += math.prod(files.shape(name))
    if served == torch.float32 and len(counts) > 1:
        return torch.float32
    return counts.most_common(1)[0][0]


def _check_room(hollow: Any, dtype: torch.dtype) -> None:
    """Linux would grant the memory, and then kill the process."""
    needed = hollow.num_parameters() * dtype.itemsize
    if needed > (free := psutil.virtual_memory().available):
        raise SettingsError(
            f"transformers' copy of the model needs {gib(needed)} of main memory, "
            f"and {gib(free)} is free"
        )
