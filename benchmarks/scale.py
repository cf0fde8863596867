"""Costs that must not grow: with the frame count, the tensor's size, or the archive's."""

import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import trajstore
from benchmarks.common import Setup, Table, seconds, size_of, write
from trajstore._storage.local import LocalFile


def measure(setup: Setup) -> Iterator[Table]:
    table = Table("scale", "Scaling", plotted=False)
    for part in (
        _many_frames,
        _many_tensors,
        _large_frames,
        _start_up,
        *(() if setup.quick else (_huge,)),
    ):
        for row, value in part(setup):
            table.add(row, "measured", value)
    yield table


def _read(path: Path, position: int) -> None:
    with trajstore.Trajectory(path) as run:
        run.get_weights(position)


def _many_frames(setup: Setup) -> Iterator[tuple[str, float]]:
    count, path, rng = (
        1024 if setup.quick else 100_000,
        setup.scratch / "long.tar",
        np.random.default_rng(0),
    )
    values, times = rng.normal(size=256).astype("f4"), [time.perf_counter()]
    with trajstore.Trajectory(path, "w") as run:
        for i in range(1, count + 1):
            values += rng.normal(0, 1e-3, 256).astype("f4")
            run.append({"w": values}, metrics={"loss": 1 / i})
            if i % (count // 10) == 0:
                times.append(time.perf_counter())
    for tenth, took in (("first", times[1] - times[0]), ("last", times[-1] - times[-2])):
        yield f"ms an append, {tenth} tenth of {count:,} frames", 1e3 * took / (count // 10)
    yield "ms to open them and read the last", 1e3 * seconds(lambda: _read(path, -1), 5)
    for position in (31, 1023 if setup.quick else 10_015):  # each the furthest from a keyframe
        took = seconds(lambda at=position: _read(path, at), 5)
        yield f"ms to open them and read frame {position:,}", 1e3 * took


def _many_tensors(setup: Setup) -> Iterator[tuple[str, float]]:
    count, rng = 1000 if setup.quick else 50_000, np.random.default_rng(0)
    walk = rng.normal(0, 0.05, (count, 256)) + rng.normal(0, 1e-4, (8, count, 256)).cumsum(0)
    path, walk = setup.scratch / "many.tar", walk.astype("f4")
    apart = [{f"t{i}": row for i, row in enumerate(rows)} for rows in walk]
    for how, frames in (("apart", apart), ("stacked", [{"t": rows} for rows in walk])):
        what = f"{count:,} tensors of 1 KB, {how}"
        yield f"ms a frame to write {what}", 1e3 * seconds(partial(write, path, frames), 2) / 8
        yield f"ms a frame to read {what}", 1e3 * seconds(partial(_replay, path), 2) / 8
        yield f"raw bytes over stored bytes for {what}", walk.nbytes / size_of(path)


def _replay(path: Path) -> None:
    with trajstore.Trajectory(path) as run:
        for frame in run:
            frame.values()


def _peak(work: Callable[[], object]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _large_frames(setup: Setup) -> Iterator[tuple[str, float]]:
    frames = setup.frames("finetune" if setup.quick else "gpt2_f32")
    frames = frames + frames[-2::-1]  # there and back, for a longer chain
    path, size = setup.scratch / "large.tar", sum(array.nbytes for array in frames[0].values())
    name = max(frames[0], key=lambda key: frames[0][key].size)

    yield "peak memory writing, in frames", _peak(lambda: write(path, frames)) / size
    yield "peak memory reading in order, in frames", _peak(lambda: _replay(path)) / size
    one = _peak(lambda: trajstore.Trajectory(path)[-1][name])
    yield "peak memory reading one tensor, in that tensor", one / frames[0][name].nbytes
    with mock.patch.object(LocalFile, "read", autospec=True, side_effect=LocalFile.read) as read:
        trajstore.Trajectory(path).series(name, 1)
    share = sum(call.args[2] for call in read.call_args_list) / size_of(path)
    yield "% of the archive read for the series of one row", 100 * share


def _start_up(setup: Setup) -> Iterator[tuple[str, float]]:
    # With cached bytecode, as an installed package has.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}

    def start(*arguments: str) -> float:
        command = [sys.executable, *arguments]
        return seconds(lambda: subprocess.run(command, env=env, check=True, capture_output=True), 7)

    extra = start("-c", "import trajstore") - start("-c", "import numpy")
    yield "ms to import trajstore, over NumPy", 1e3 * extra
    yield (
        "ms for `trajstore info`",
        1e3 * start("-m", "trajstore", "info", str(setup.scratch / "long.tar")),
    )


def _huge(setup: Setup) -> Iterator[tuple[str, float]]:
    """Random bits do not compress, so four frames of one 2.2 GB tensor pass 8 GiB."""
    path, digests = setup.scratch / "huge.tar", []
    with trajstore.Trajectory(path, "w", keyframe_interval=1) as run:
        for seed in range(4):
            bits = np.random.SFC64(seed).random_raw(275_000_000)
            run.append({"w": bits.view(ml_dtypes.bfloat16)})
            digests.append(int(np.bitwise_xor.reduce(bits)))
    with trajstore.Trajectory(path) as run:
        assert [int(np.bitwise_xor.reduce(frame["w"].view("u8"))) for frame in run] == digests
    yield "GiB in an archive of 2.05 GiB tensors, read back right", size_of(path) / 2**30
