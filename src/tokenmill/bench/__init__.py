"""Measuring throughput and latency."""
