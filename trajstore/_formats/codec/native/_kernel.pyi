"""Kinds are those of kinds.py. No call holds the GIL while it works."""

from typing import Any

def survey(tensors: list[tuple[int, Any, bool]], threads: int, /) -> bytes:
    """Takes (kind, data, whether to measure). Returns a `Survey` of module.c for each."""

def encode(tensors: list[tuple[Any, ...]], out: Any, threads: int, /) -> bytes:
    """Fills `out` with chunks, end to end, and returns a `Coded` of module.c for each.

    A tensor is (kind, data, last, before, past, allowed, row length, first element, is raw,
    is measured, floats, the known moments of `past`). `out` needs room for the data, and one byte
    a chunk.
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

def patch(
    tensors: list[tuple[int, int, Any, int, Any, int, bool]],
    table: tuple[int, ...],
    tables: Any,
    descriptor: int,
    longest_chain: int,
    threads: int,
    /,
) -> list[tuple[int, int] | None]:
    """Overwrites each tensor with its values in a table. Not on Windows.

    A tensor is (slot, kind, data, their digest, earlier values, their digest, whether those are
    only a trend). It gets the two new digests, which are 0 if it came out wrong; or None.
    """

def decode_chunk(kind: int, chunk: Any, out: Any, last: Any = ..., before: Any = ..., /) -> None:
    """Raises ValueError for a malformed one."""

def copy(out: Any, data: Any, threads: int, /) -> None:
    """Past the cache, on a processor with AVX. The two are of one size, and do not overlap."""

def start_writeback(descriptor: int, offset: int, length: int, /) -> None:
    """On Linux, has the disk begin to take this range of a file. It does not wait for that."""

def use(path: str = ..., /) -> str:
    """Take the path of this name if it can run, else the fastest. Returns the one in use."""
