"""Lossless encoding and decoding, against ZipNN's delta mode on the same threads.

ZipNN works from memory to memory. trajstore's time also has the copy in `append`, the checksums,
and writing or reading the file, but not the final sync.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trajstore
from benchmarks import peers
from benchmarks.common import Frames, Setup, Table, raw_bytes, seconds


def measure(setup: Setup) -> Iterator[Table]:
    encoding = Table("encode", "Lossless encoding, MB/s")
    decoding = Table("decode", "Decoding frames in order, MB/s")
    path = setup.scratch / "run.tar"
    for name, frames in setup.runs():
        megabytes, repeats = raw_bytes(frames) / 1e6, 3 if name in setup.names else 1
        for threads in (1, 2):
            os.environ["TRAJSTORE_THREADS"] = str(threads)
            peer, on = peers.ZipNN(frames, delta=True, threads=threads), f"{threads} thread(s)"
            encoding.add(f"ZipNN, {on}", name, megabytes / seconds(peer.encode, repeats))
            decoding.add(f"ZipNN, {on}", name, megabytes / seconds(peer.decode, repeats))
            assert peer.decode() == peer.buffers[-1]
            del peer
            ours = min(_encode(path, frames) for _ in range(repeats))
            encoding.add(f"trajstore, {on}", name, megabytes / ours)
            decoding.add(
                f"trajstore, {on}", name, megabytes / seconds(partial(_decode, path), repeats)
            )
    del os.environ["TRAJSTORE_THREADS"]
    yield from (encoding, decoding)


def _encode(path: Path, frames: Frames) -> float:
    with trajstore.Trajectory(path, "w") as run:
        return seconds(lambda: ([run.append(frame) for frame in frames], len(run)))


def _decode(path: Path) -> None:
    with trajstore.Trajectory(path) as run:
        for frame in run:
            frame.values()
