"""`tokenmill verify`: the engine against transformers, on the same weights and tokens."""
