"""Tensors in, tensors out: each Triton kernel beside its PyTorch reference."""
