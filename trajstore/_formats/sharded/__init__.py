"""Frames that ranks wrote in parts: a stub in the archive, and a reader that joins them."""
