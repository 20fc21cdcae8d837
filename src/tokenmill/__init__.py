"""A fast LLM inference engine in Python and Triton.

The names in `__all__` are the public interface; every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenmill.errors import (
    EngineError,
    FileError,
    ModelError,
    RequestError,
    SettingsError,
    TokenmillError,
)

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "FileError",
    "Logprob",
    "ModelError",
    "RequestError",
    "RequestHandle",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "SettingsError",
    "StructuredOutputsParams",
    "TokenmillError",
]

# Imported on first use, so that importing one submodule does not import them all.
_MODULE_OF = {
    "LLM": "llm",
    "SamplingParams": "config.sampling",
    "StructuredOutputsParams": "config.structured",
    "RequestHandle": "engine.handle",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "RequestMetrics": "outputs",
    "RequestOutput": "outputs",
}

if TYPE_CHECKING:
    from tokenmill.config.sampling import SamplingParams
    from tokenmill.config.structured import StructuredOutputsParams
    from tokenmill.engine.handle import RequestHandle
    from tokenmill.llm import LLM
    from tokenmill.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
        return getattr(import_module(f"tokenmill.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
