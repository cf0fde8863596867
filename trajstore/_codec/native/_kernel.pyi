"""Kinds are those of kinds.py. No call holds the GIL while it works."""

from typing import Any

def survey(tensors: list[tuple[int, Any, bool]], threads: int, /) -> bytes:
    """Takes (kind, data, whether to measure). Returns a `Survey` of module.c for each."""

def encode(tensors: list[tuple[Any, ...]], out: Any, threads: int, /) -> bytes:
    """Fills `out` with chunks, end to end, and returns a `Coded` of module.c for each.

    A tensor is (kind, data, last, before, past, allowed, row length, first element, is raw,
    is measured, floats). `out` needs room for the data, and one byte a chunk.
    """

def decode(chains: list[tuple[Any, ...]], threads: int, /) -> bytes:
    """Returns a byte for each chunk of each chain: 1 if it was decoded, else 0.

    A chain is (kind, size, last, before, steps), and each step stands on those before it. A step
    is (stored bytes, their offset, its chunks as a table lists them, number of bases, out or None).
    """

def decode_chunk(kind: int, chunk: Any, out: Any, last: Any = ..., before: Any = ..., /) -> None:
    """Raises ValueError for a malformed one."""

def use(path: str = ..., /) -> str:
    """Take the path of this name if it can run, else the fastest. Returns the one in use."""
