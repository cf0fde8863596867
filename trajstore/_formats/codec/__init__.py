"""Tensors to chunks of bytes and back. Does no I/O."""
