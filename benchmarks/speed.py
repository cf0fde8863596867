"""Encoding and decoding, against the peers' delta modes on the same threads, and against memcpy.

The peers work from memory to memory. trajstore's time also has the copy in `append`, the checksums,
the statistics, and writing or reading the file, but not the final sync.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import trajstore
from benchmarks import peers
from benchmarks.common import Frames, Setup, Table, raw_bytes, seconds, write
from trajstore._formats.codec import native

_Timers = dict[str, tuple[Callable[[], float], Callable[[], float]]]  # to encode, and to decode


def measure(setup: Setup) -> Iterator[Table]:
    encoding = Table("encode", "Encoding, MB/s")
    decoding = Table("decode", "Decoding frames in order, MB/s")
    picking = Table("random", "Opening the archive and reading a frame at random, ms")
    for name, frames in setup.runs():
        megabytes = raw_bytes(frames) / 1e6
        rounds = 1 if setup.quick else 3 if megabytes > 500 else 7
        for threads in (1, 2):
            with mock.patch.dict(os.environ, TRAJSTORE_THREADS=str(threads)):
                best = _in_turns(_timers(setup, frames, threads), rounds)
            for method, (to_encode, to_decode) in best.items():
                encoding.add(f"{method}, {threads} thread(s)", name, megabytes / to_encode)
                decoding.add(f"{method}, {threads} thread(s)", name, megabytes / to_decode)
        slow = peers.Z4ai(frames)  # once, as it takes minutes and gains nothing from threads
        encoding.add("z4ai", name, megabytes / seconds(slow.encode))
        decoding.add("z4ai", name, megabytes / _decode_peer(slow))
        del slow
        encoding.add("memcpy, 1 thread", name, megabytes / _copy(frames))
        picking.add("compiled codec", name, _pick(write(setup.scratch / "run.tar", frames)))
        with mock.patch.object(native, "kernel", None), mock.patch.object(native, "warn_if_slow"):
            picking.add("NumPy codec", name, _pick(write(setup.scratch / "run.tar", frames)))
    yield from (encoding, decoding, picking)


def _timers(setup: Setup, frames: Frames, threads: int) -> _Timers:
    timers: _Timers = {}
    for method, tolerance in (("trajstore", None), ("trajstore at 1e-3", 1e-3)):
        path = setup.scratch / f"{tolerance}.tar"
        timers[method] = partial(_encode, path, frames, tolerance), partial(_decode, path)
    peer = peers.ZipNN(frames, delta=True, threads=threads)
    timers["ZipNN"] = partial(seconds, peer.encode), partial(_decode_peer, peer)
    return timers


def _in_turns(timers: _Timers, rounds: int) -> dict[str, np.ndarray]:
    """The methods take turns, so that a slow spell of the machine falls on all of them."""
    times: dict[str, list[list[float]]] = {method: [] for method in timers}
    for _ in range(rounds):
        for method, both in timers.items():
            times[method].append([timer() for timer in both])
    return {method: np.min(found, axis=0) for method, found in times.items()}


def _encode(path: Path, frames: Frames, tolerance: float | None) -> float:
    with trajstore.Trajectory(path, "w", tolerance=tolerance) as run:
        return seconds(lambda: ([run.append(frame) for frame in frames], len(run)))


def _decode(path: Path) -> float:
    def read() -> None:
        with trajstore.Trajectory(path) as run:
            for frame in run:
                frame.values()

    return seconds(read)


def _decode_peer(peer: peers.ZipNN | peers.Z4ai) -> float:
    last = []
    took = seconds(lambda: last.append(peer.decode()))
    assert last == peer.buffers[-1:]
    return took


def _copy(frames: Frames) -> float:
    """Into memory that is already in use, which is the least that taking a frame can cost."""
    to = {key: array.copy() for key, array in frames[0].items()}
    return seconds(lambda: [np.copyto(to[key], one[key]) for one in frames for key in to], 3)


def _pick(path: Path) -> float:
    def read() -> None:
        for position in positions:
            with trajstore.Trajectory(path) as run:
                run[position].values()

    with trajstore.Trajectory(path) as run:
        positions = np.random.default_rng(0).permutation(len(run))[:12]
    return 1e3 * seconds(read, 2) / len(positions)
