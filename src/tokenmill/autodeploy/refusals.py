"""Turning what goes wrong in a model's code into one error that names the model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedConfig

from tokenmill.errors import ModelError, TokenmillError


@contextmanager
def refusing(config: PreTrainedConfig) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"AutoDeploy cannot serve this {config.model_type}: {error}") from error


@contextmanager
def running_their_code(doing: str) -> Iterator[None]:
    """Any error in it becomes a `ModelError`, and transformers' advice stays out of the log."""
    try:
        with muted("transformers"):
            yield
    except (TokenmillError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ModelError(f"{doing} failed with {first_line(error)}") from error


@contextmanager
def muted(name: str) -> Iterator[None]:
    """Inside, that logger passes on only errors."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def first_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:160]}".removesuffix(": ")
