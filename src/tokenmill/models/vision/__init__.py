"""Vision towers, and where each family keeps its language model."""
