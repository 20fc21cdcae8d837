"""The steps from a source to an RGB image. `media/sources.py` is the way in."""
