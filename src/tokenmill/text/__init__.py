"""Text to tokens and back: templates, incremental decoding, stop strings."""
