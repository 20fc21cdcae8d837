"""Training an EAGLE-3 head for a model."""
