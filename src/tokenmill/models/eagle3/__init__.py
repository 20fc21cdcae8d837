"""EAGLE-3: one decoder layer that drafts tokens from its target's residual stream."""
