"""The codecs in NumPy, a chunk at a time."""
