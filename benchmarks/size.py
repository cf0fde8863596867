"""Bytes on disk, when each frame goes through `append`."""

from collections.abc import Iterator

import safetensors.numpy
import zstandard

from benchmarks import peers
from benchmarks.common import Setup, Table, raw_bytes, size_of, write


def measure(setup: Setup) -> Iterator[Table]:
    table = Table("size", "Raw bytes over stored bytes (higher is better)")
    for name, frames in setup.runs():
        sizes = {"safetensors": sum(len(safetensors.numpy.save(frame)) for frame in frames)}
        if name in setup.names:  # it takes minutes on the large run, and has no bfloat16
            sizes["classic layout, gtar zip"] = size_of(write(setup.scratch / "run.zip", frames))
        alone = peers.ZipNN(frames, delta=False)
        sizes["zstd -3"] = sum(len(zstandard.compress(buffer, 3)) for buffer in alone.buffers)
        sizes["ZipNN"] = alone.encode()
        del alone
        sizes["ZipNN, one chain of deltas"] = peers.ZipNN(frames, delta=True).encode()
        sizes["z4ai, one chain of deltas"] = peers.Z4ai(frames).encode()
        for tolerance in (None, 1e-4, 1e-3, 1e-2):
            path = write(setup.scratch / "run.tar", frames, tolerance=tolerance)
            sizes[f"trajstore, {f'{tolerance:.0e}' if tolerance else 'lossless'}"] = size_of(path)
        for method, size in sizes.items():
            table.add(method, name, raw_bytes(frames) / size)
    yield table
