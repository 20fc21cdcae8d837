"""Accuracy on lm-eval's tasks. Only `tables`, `layouts` and `report` import without it."""
