"""Number formats of linear layers: a class each, whoever produced the checkpoint."""
