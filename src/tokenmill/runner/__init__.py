"""A step on the device: batch tensors, graphs, sampling and the memory plan."""
