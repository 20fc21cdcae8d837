"""Sequences, pages, the prefix cache and the plan for the next step. No torch."""
