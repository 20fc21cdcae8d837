"""The blocks that models are built from. They hide number formats and the cache."""
