"""The ways in which checkpoints store a linear layer: from its tensors to a number format."""
