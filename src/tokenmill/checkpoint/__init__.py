"""Finding a model and reading its files."""
