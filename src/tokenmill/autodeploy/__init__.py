"""The factory for models that have no native file: it rewrites what transformers builds."""
