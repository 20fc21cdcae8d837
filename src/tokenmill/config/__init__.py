"""Settings and sampling parameters."""
