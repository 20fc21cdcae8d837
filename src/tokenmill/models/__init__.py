"""Model factories: one short file per family."""
