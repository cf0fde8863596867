"""Every step of post-training, and large frames on their way to a disk, beside the peers.

All have two threads, but for XOR and zstd. The methods take turns. A step's time is the median of
the late steps, and that of the large frames the best of five tries.
"""

import collections
import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

import trajstore
from benchmarks import fine_tuning, peers
from benchmarks.common import Setup, Table, raw_bytes, seconds, size_of

_LONG_RUN, _LATE = 200, 8  # frames; the steps before the second are left out of the times


def measure(setup: Setup) -> Iterator[Table]:
    if setup.quick:  # which downloads nothing
        return
    steps = Table("steps", "A late step of distilgpt2 in bfloat16", plotted=False)
    folders = Table("steps_peers", "Whole runs, beside moonclip and lmz", plotted=False)
    for name, settings in fine_tuning.RUNS.items():
        frames = list(fine_tuning.frames_of(*settings, setup.seed))
        _steps(setup, steps, name, frames)
        _whole_runs(setup, folders, name, frames)
    del frames
    yield from (steps, folders, _long_run(setup), _large_frames(setup))


class _Times(collections.defaultdict[str, list[float]]):
    def __init__(self) -> None:
        super().__init__(list)

    def take(self, name: str, work: Callable[[], object]) -> None:
        self[name].append(1e3 * seconds(work))

    def medians(self, first: int) -> dict[str, float]:
        return {name: float(np.median(times[first:])) for name, times in self.items()}


def _append_and_sync(run: trajstore.Trajectory, source: Any) -> None:
    run.append(source)
    run.flush()


def _sync(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def _steps(setup: Setup, table: Table, name: str, frames: list[dict[str, Any]]) -> None:
    import safetensors.torch
    import torch
    from transformers import AutoModelForCausalLM

    trained, worker, reloader = (
        AutoModelForCausalLM.from_pretrained(fine_tuning.MODEL, dtype=torch.bfloat16)
        for _ in range(3)
    )
    path, file = setup.scratch / "run.tar", setup.scratch / "model.safetensors"
    times, sent, sizes, zstd, last = _Times(), [], [], zstandard.ZstdCompressor(1), None

    def send(new: np.ndarray, old: np.ndarray) -> None:
        sent.append(len(zstd.compress(new ^ old)))

    def reload() -> None:
        reloader.load_state_dict(safetensors.torch.load_file(file), strict=False)

    with trajstore.Trajectory(path, "w") as writer, trajstore.Trajectory(path) as run:
        following = run.follow(worker, timeout=0)
        for frame in frames:
            trained.load_state_dict(frame, strict=False)
            flat = np.concatenate([one.view(torch.int16).numpy().ravel() for one in frame.values()])
            times.take("writing, with a sync", partial(_append_and_sync, writer, trained))
            times.take("XOR and zstd 1", partial(send, flat, flat if last is None else last))
            safetensors.torch.save_file(frame, file)
            _sync(file)
            times.take("following", partial(next, following))
            times.take("a cached safetensors file into the model", reload)
            assert all(map(torch.equal, worker.parameters(), trained.parameters()))
            changed, last = float(np.mean(flat != last)), flat
            sizes.append(size_of(path))
    stored = (sizes[-1] - sizes[_LATE]) / len(sizes[_LATE + 1 :])  # with all that the file adds
    table.add("elements that change, %", name, 100 * changed)
    table.add("raw size over the step's: trajstore", name, flat.nbytes / stored)
    table.add("… XOR and zstd 1", name, flat.nbytes / np.mean(sent[_LATE + 1 :]))
    for row, value in (ms := times.medians(_LATE)).items():
        table.add(f"ms: {row}", name, value)
    writing, xor, follow, load = ms.values()
    table.add("speed of writing, over XOR and zstd 1", name, xor / writing)
    table.add("speed of following, over reading safetensors", name, load / follow)


def _whole_runs(setup: Setup, table: Table, name: str, frames: list[dict[str, Any]]) -> None:
    raw = sum(one.nbytes for frame in frames for one in frame.values())
    for method, kind in peers.WHOLE_RUNS.items():
        (folder := setup.scratch / "peer").mkdir()
        write = kind(folder / "stored", frames)
        table.add(f"{method}: writing, ms a frame", name, 1e3 * seconds(write) / len(frames))
        table.add(f"{method}: raw size over stored", name, raw / size_of(folder / "stored"))
        shutil.rmtree(folder)


def _long_run(setup: Setup) -> Table:
    table = Table("steps_long", f"{_LONG_RUN} frames of small_steps", plotted=False)
    ways: dict[str, dict[str, Any]] = {
        "default": {},
        "with base=": {"base": fine_tuning.MODEL},
        "keyframe_interval=32": {"keyframe_interval": 32},
    }
    paths, raw = {way: setup.scratch / f"long{at}.tar" for at, way in enumerate(ways)}, 0
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(trajstore.Trajectory(paths[k], "w", **ways[k])) for k in ways]
        for frame in fine_tuning.frames_of(1e-6, 1, _LONG_RUN, setup.seed):
            raw += sum(one.nbytes for one in frame.values())
            for run in runs:
                run.append(frame)

    def read(path: Path, position: int) -> None:
        with trajstore.Trajectory(path) as run:
            run[position].values()

    positions = np.random.default_rng(0).permutation(_LONG_RUN)[:12].tolist()
    for way, path in paths.items():
        table.add("raw size over the archive's", way, raw / size_of(path))
        took = [seconds(partial(read, path, position), 2) for position in positions]
        table.add("opening it and reading a frame at random, ms", way, 1e3 * np.mean(took))
    return table


def _large_frames(setup: Setup) -> Table:
    """distilgpt2 without its embedding, there and back and there again for a longer chain."""
    import safetensors.numpy

    frames = setup.frames("gpt2_f32")
    frames = [{k: v for k, v in frame.items() if "wte" not in k} for frame in frames]
    frames = frames + frames[-2::-1] + frames[1:]
    title = f"Float32 frames of {raw_bytes(frames[:1]) / 1e6:.0f} MB"
    table, zipnn = (
        Table("steps_large", title, plotted=False),
        peers.ZipNN(frames, delta=True, threads=2),
    )
    path, files = setup.scratch / "large.tar", setup.scratch / "files"

    def write() -> None:
        with trajstore.Trajectory(path, "w") as run:
            for frame in frames:
                run.append(frame)

    def read() -> None:
        with trajstore.Trajectory(path) as run:
            for frame in run:
                frame.values()

    def save() -> None:
        for number, frame in enumerate(frames):
            safetensors.numpy.save_file(frame, files / str(number))
            _sync(files / str(number))

    times = _Times()
    for _ in range(5):
        files.mkdir()
        times.take("writing to the disk", write)
        times.take("ZipNN's encoding", zipnn.encode)
        times.take("safetensors with a sync", save)
        times.take("reading", read)
        times.take("ZipNN's decoding", zipnn.decode)
        shutil.rmtree(files)
        path.unlink()
    for row, value in (ms := {name: min(tries) for name, tries in times.items()}).items():
        table.add(f"ms a frame: {row}", "measured", value / len(frames))
    writing, encoding, saving, reading, decoding = ms.values()
    table.add("speed of writing, over ZipNN's", "measured", encoding / writing)
    table.add("speed of writing, over safetensors'", "measured", saving / writing)
    table.add("speed of reading, over ZipNN's", "measured", decoding / reading)
    return table
