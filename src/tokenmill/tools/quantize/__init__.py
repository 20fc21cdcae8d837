"""`tokenmill quantize`: from a model to a compressed-tensors checkpoint, and a report on it."""
