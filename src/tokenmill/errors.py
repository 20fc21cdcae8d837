"""The errors that tokenmill raises on purpose. Each message names the cause."""


class TokenmillError(Exception):
    """The base of every error below."""


class SettingsError(TokenmillError, ValueError):
    """A setting is unknown, out of range, or cannot be honoured on this machine."""


class ModelError(TokenmillError):
    """A model cannot be found, read or run."""


class RequestError(TokenmillError, ValueError):
    """A prompt or its sampling parameters are invalid. Other requests are unaffected."""


class FileError(TokenmillError):
    """A prompt, dataset, settings or result file cannot be read or written."""


class EngineError(TokenmillError):
    """The engine has failed or was shut down, and takes no more requests."""
