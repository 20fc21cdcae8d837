"""Absorbed attention on Hopper at DeepSeek's widths, 512 and 64, in Gluon."""
