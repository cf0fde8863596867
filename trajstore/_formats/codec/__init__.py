"""Encoding tensors as chunks of bytes, and decoding them. Nothing here does I/O."""
