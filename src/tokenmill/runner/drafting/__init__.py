"""Speculative decoding: the drafters, and the runner that verifies what they propose."""
