"""Accuracy on lm-eval's tasks. `extra`, `tables`, `layouts` and `report` import without it."""
