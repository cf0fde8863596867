"""Runs for a quota, a watch on the disk, and what must hold of any frame that stays."""

import contextlib
import errno
import math
import os
import threading

import numpy as np

import trajstore
from trajstore._storage.local import LockedFile
from trajstore.trajectory.frames import view_of

SIZE = 12_000  # values in a frame's large tensor, so that a frame takes about 50 kB


def walk(count, seed=0, size=SIZE, pace=0.05, dtype="f4"):
    """Frames in which one tensor trains, one is frozen, and two are too small to round."""
    rng = np.random.default_rng(seed)
    weights, frozen, frames = rng.normal(size=size), rng.normal(size=600).astype(dtype), []
    for step in range(count):
        small = {"bias": rng.normal(size=3).astype(dtype), "step": np.array(step)}
        frames.append({"w": weights.astype(dtype), "frozen": frozen, **small})
        weights = weights + pace * rng.normal(size=size)
    return frames


def loss(step, best=17):
    return 1.0 + abs(step - best)


def write(path, frames, mode="w", start=0, **options):
    with trajstore.Trajectory(path, mode, **options) as run:
        append(run, frames, start)
    return frames


def append(run, frames, start=0):
    for step, frame in enumerate(frames[start:], start):
        run.append(frame, metrics={"val_loss": loss(step)})


def steps(path, **options):
    with trajstore.Trajectory(path, **options) as run:
        return list(map(int, run.frames))


def rms(values):
    return math.sqrt(np.mean(np.square(values, dtype="f8")))


def assert_true(frame, frames, most=0.1):
    """Its errors are within its bounds, and those within what a quota may do."""
    expected, found, bounds = frames[int(frame.label)], dict(frame), frame.bounds
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert (found[name].dtype, found[name].shape) == (values.dtype, values.shape)
        values = values.astype("f8")
        allowed = min(most * rms(values), rms(values - frames[0][name].astype("f8")) / 5)
        error = np.abs(found[name].astype("f8") - values).max()
        assert error <= bounds[name] <= allowed * (1 + 1e-6), (frame.label, name)
        assert bounds[name] <= frame.tolerance * rms(values) * (1 + 1e-6), (frame.label, name)


def assert_sound(path, frames, most=0.1, exact=(), **options):
    """Returns the steps that have stayed."""
    with trajstore.Trajectory(path, **options) as run:
        for frame in run:
            assert_true(frame, frames, most)
        assert run.logs["val_loss"].tolist() == [loss(step) for step in range(len(frames))]
        assert all(run.at(str(step)).exact for step in exact)
        kept = list(map(int, run.frames))
    options.pop("group", None)
    report = trajstore.verify(path, **options)
    assert report.ok, report
    return kept


def size_of(folder):
    return sum(
        os.path.getsize(os.path.join(at, one)) for at, _, names in os.walk(folder) for one in names
    )


class Disk:
    """Measures a folder after each change to any file, and calls `on_change` with the count."""

    def __init__(self, monkeypatch, folder, on_change=lambda count: None):
        self.folder, self.on_change, self.peak, self.changes, self.written = (
            folder,
            on_change,
            0,
            0,
            0,
        )
        self._is_paused = False
        for owner, names in ((LockedFile, ("write", "truncate")), (os, _CHANGES)):
            for name in names:
                monkeypatch.setattr(owner, name, self._watched(name, getattr(owner, name)))

    def _watched(self, name, real):
        def change(*arguments, **options):
            result = real(*arguments, **options)
            if not self._is_paused:
                with self.paused():
                    self.written += memoryview(arguments[2]).nbytes if name == "write" else 0
                    self.changes, self.peak = self.changes + 1, max(self.peak, size_of(self.folder))
                    self.on_change(self.changes)
            return result

        return change

    @contextlib.contextmanager
    def paused(self):
        was, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was


_CHANGES = ("replace", "rename", "link", "remove", "unlink")


def assert_nothing_is_left_over(path):
    """Every file in the archive's folder is one that a reader needs."""
    with trajstore.Trajectory(path) as run:
        history = view_of(run).history
        needed = {one.location.name for one in history.group.infos() if one.may_move}
        needed |= {history.archive.catalogue_name, "current"}
    (folder,) = path.parent.glob("*.stretches/*")
    files = (one.relative_to(folder) for one in folder.rglob("*") if one.is_file())
    assert {one.parts[0].partition(".")[0] for one in files} == needed


def fill_at(monkeypatch, folder, room):
    """Have the disk take as much of a write as fits in `room`, and then fail."""
    real = LockedFile.write

    def write(file, offset, data):
        data = bytes(data)
        fitting = max(room - size_of(folder) + file.size() - offset, 0)
        real(file, offset, data[:fitting])
        if fitting < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(LockedFile, "write", write)


@contextlib.contextmanager
def sampling(folder):
    """Yields a list that gets the folder's size now and then, for files that others write."""
    sizes, stop = [], threading.Event()

    def sample():
        while not stop.wait(0.005):
            with contextlib.suppress(FileNotFoundError):
                found = {one: one.stat().st_size for one in folder.rglob("*") if one.is_file()}
                # A file that went meanwhile was never there together with the others' growth.
                sizes.append(sum(size for one, size in found.items() if one.exists()))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield sizes
    finally:
        stop.set()
        thread.join()
