"""The peers, used as their documentation says. ZipNN and z4ai take a frame as one buffer."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.common import Frames, write


def _buffers(frames: Frames) -> list[bytes]:
    return [b"".join(array.tobytes() for array in one.values()) for one in frames]


def _dtype(frames: Frames) -> str:
    return max(frames[0].values(), key=lambda array: array.nbytes).dtype.name


class ZipNN:
    def __init__(self, frames: Frames, *, delta: bool, threads: int = 0) -> None:
        import zipnn

        self.buffers = _buffers(frames)
        options = {"bytearray_dtype": _dtype(frames), "threads": threads}
        self._alone = zipnn.ZipNN(**options)
        self._delta: Any = zipnn.ZipNN(delta_compressed_type="byte", **options) if delta else None
        self._packed: list[bytes] = []

    def encode(self) -> int:
        """Returns the bytes that it takes."""
        self._packed, previous = [], None
        for buffer in self.buffers:
            if self._delta and previous:
                self._packed.append(self._delta.compress(buffer, delta_second_data=previous))
            else:
                # It reorders the bits of its input in place.
                self._packed.append(self._alone.compress(bytes(bytearray(buffer))))
            previous = buffer
        return sum(map(len, self._packed))

    def decode(self) -> bytes:
        """Returns the last frame."""
        previous = b""
        for packed in self._packed:
            if self._delta and previous:
                previous = self._delta.decompress(packed, delta_second_data=previous)
            else:
                previous = self._alone.decompress(packed)
        return previous


class Z4ai:
    """Its delta mode."""

    def __init__(self, frames: Frames) -> None:
        self.buffers = _buffers(frames)
        self._dtype = {"float32": "fp32", "bfloat16": "bf16"}[_dtype(frames)]
        self._packed: list[bytes] = []

    def encode(self) -> int:
        import z4ai

        self._packed = [z4ai.compress(self.buffers[0], dtype=self._dtype)]
        for before, buffer in itertools.pairwise(self.buffers):
            self._packed.append(z4ai.compress_delta(buffer, before, dtype=self._dtype))
        return sum(map(len, self._packed))

    def decode(self) -> bytes:
        import z4ai

        previous = z4ai.decompress(self._packed[0])
        for packed in self._packed[1:]:
            previous = z4ai.decompress_delta(packed, previous)
        return previous


# Each of these prepares to store PyTorch's tensors at a path, and returns the work that is timed.


def _trajstore(path: Path, frames: Frames) -> Callable[[], object]:
    path.mkdir()
    return lambda: write(path / "run.tar", frames)


def _moonclip(path: Path, frames: Frames) -> Callable[[], object]:
    """It is told to delete nothing, and to store no frame whole but the first."""
    import moonclip

    limits = {"max_full_snapshots": 1000, "max_deltas_per_full": 1000}
    manager = moonclip.MoonclipManager(str(path), **limits)
    return lambda: ([manager.save_tensors(*pair) for pair in enumerate(frames)], manager.flush())


def _lmz(path: Path, frames: Frames) -> Callable[[], object]:
    """It packs a folder of finished checkpoints, whose writing is not timed."""
    import lmz
    import safetensors.torch

    (folder := path.with_name("checkpoints")).mkdir()
    for number, frame in enumerate(frames):
        safetensors.torch.save_file(frame, folder / f"{number:04d}.safetensors")
    return lambda: lmz.compress(str(folder), str(path), workers=2)


WHOLE_RUNS = {"trajstore": _trajstore, "moonclip": _moonclip, "lmz": _lmz}
