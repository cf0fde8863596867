"""Kinds are those of kinds.py. No call holds the GIL while it works."""

from typing import Any

def survey(tensors: list[tuple[int, Any, bool]], threads: int, /) -> bytes:
    """Takes (kind, data, whether to measure). Returns a `Survey` of module.c for each."""

def encode(tensors: list[tuple[Any, ...]], out: Any, threads: int, /) -> bytes:
    """Fills `out` with chunks, end to end, and returns a `Coded` of module.c for each.

    A tensor is (kind, data, last, before, past, allowed, row length, first element, is raw,
    is measured, floats). `out` needs room for the data, and one byte a chunk.
    """

def read(
    wanted: list[tuple[int, Any, int, int]],
    table: tuple[int, ...],
    tables: Any,
    recent: dict[Any, Any],
    descriptor: int,
    longest_chain: int,
    threads: int,
    /,
) -> list[Any]:
    """The bytes of each (slot, lineage, kind, size) of a table, or None. Not on Windows.

    `tables` gives for a table's reference its records, its chunks and its bases, and keeps them.
    `recent` is as in decoder.py, and is kept up to date.
    """

def decode_chunk(kind: int, chunk: Any, out: Any, last: Any = ..., before: Any = ..., /) -> None:
    """Raises ValueError for a malformed one."""

def copy(out: Any, data: Any, /) -> None:
    """Past the cache, on a processor with AVX. The two are of one size, and do not overlap."""

def use(path: str = ..., /) -> str:
    """Take the path of this name if it can run, else the fastest. Returns the one in use."""
