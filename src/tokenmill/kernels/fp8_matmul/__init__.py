"""Matmuls on FP8 weights with any grid of scales. `kernels.linear` chooses among them."""
