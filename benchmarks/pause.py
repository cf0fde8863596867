"""What logging costs a real `fit`, and what replaying costs, against Keras's own checkpoints."""

import logging
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

import trajstore
from benchmarks import workloads
from benchmarks.common import Setup, Table, seconds, size_of

_SAVERS: dict[str, Callable[[Path], Any]] = {
    "ModelCheckpoint": lambda folder: keras.callbacks.ModelCheckpoint(
        folder / "{epoch}.weights.h5", save_weights_only=True
    ),
    "OrbaxCheckpoint (async)": lambda folder: keras.callbacks.OrbaxCheckpoint(
        str(folder), max_to_keep=1000, save_on_background=True
    ),
    "Logger": lambda folder: trajstore.Logger(folder / "run.tar"),
    "Logger, 1e-3": lambda folder: trajstore.Logger(folder / "run.tar", tolerance=1e-3),
}


class _Clock(keras.callbacks.Callback):
    """One before a saver and one after it time its hook; the second can then let it catch up."""

    def __init__(self, rest: float = 0) -> None:
        super().__init__()
        self.rest = rest
        self.times: list[float] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.times.append(time.perf_counter())
        time.sleep(self.rest)


class _Run:
    def __init__(self, name: str, setup: Setup) -> None:
        keras.utils.set_random_seed(setup.seed)
        if name == "large":
            self.model, optimizer = workloads.transformer_net(768, 6), keras.optimizers.SGD(1e-2)
            (x, y), steps, self.batch = workloads.source_text(100), 1, 2
        else:
            self.model, optimizer, (x, y), _, steps = workloads.WORKLOADS[name]()
            self.batch = 16 if name == "transformer" else 64
        self.model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        rows = np.random.randint(0, len(x), min(steps, 2 if setup.quick else steps) * self.batch)
        self.data, self.folder = (x[rows], y[rows]), setup.scratch / "saved"
        self.fit(1)

    def fit(self, epochs: int, *callbacks: Any) -> None:
        self.model.fit(*self.data, self.batch, epochs, verbose=0, callbacks=list(callbacks))

    def saver(self, method: str) -> Any:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        return _SAVERS[method](self.folder)


def measure(setup: Setup) -> Iterator[Table]:
    logging.disable(logging.WARNING)  # Orbax warns at every save
    blocked = Table("blocked", "Time that fit is blocked a frame, ms (median)")
    stored = Table("logged", "Raw weights over bytes on disk, after that fit")
    replay = Table("replay", "Putting the next frame into a model, ms")
    for name in setup.names + (() if setup.quick else ("large",)):
        run = _Run(name, setup)
        epochs, rest = (4, 1.5) if name == "large" else (2 if setup.quick else 8, 0.1)
        raw = sum(array.nbytes for array in run.model.get_weights())
        for method in _SAVERS:
            before, after = _Clock(), _Clock(rest)
            run.fit(epochs, before, run.saver(method), after)
            pauses = np.subtract(after.times, before.times)
            blocked.add(method, name, 1e3 * np.median(pauses))
            frames = epochs + method.startswith("Logger")
            stored.add(method, name, raw * frames / size_of(run.folder))
            if method in ("ModelCheckpoint", "Logger"):
                replay.add(_READERS[method][0], name, 1e3 * _READERS[method][1](run))
        copies = [seconds(run.model.get_weights) for _ in range(5)]
        blocked.add("model.get_weights()", name, 1e3 * statistics.median(copies))
    yield from (blocked, stored, replay)
    yield _whole_fit(setup)


def _load_weights(run: _Run) -> float:
    files = sorted(run.folder.iterdir())
    return statistics.median(seconds(lambda f=file: run.model.load_weights(f)) for file in files)


def _replay(run: _Run) -> float:
    with trajstore.Trajectory(run.folder / "run.tar") as history:
        frames = history.replay(model=run.model)
        return statistics.median(seconds(lambda: next(frames)) for _ in range(len(history)))


_READERS = {"ModelCheckpoint": ("load_weights", _load_weights), "Logger": ("replay", _replay)}


def _whole_fit(setup: Setup) -> Table:
    """The methods take turns, so that a slow spell of the machine falls on all of them."""
    table = Table("fit", "A whole fit with a frame an epoch", plotted=False)
    epochs, rounds = (2, 1) if setup.quick else (5, 3)
    for name in setup.names if setup.quick else ("mlp", "cnn", "transformer"):
        run, times = _Run(name, setup), {}
        for _ in range(rounds):
            for method in (None, "ModelCheckpoint", "Logger"):
                callbacks = [run.saver(method)] if method else []
                took = seconds(lambda r=run, c=callbacks: r.fit(epochs, *c))
                times[method] = min(took, times.get(method, took))
        table.add("no logging, seconds an epoch", name, times[None] / epochs)
        for method in ("ModelCheckpoint", "Logger"):
            table.add(f"{method}, % more", name, 100 * (times[method] / times[None] - 1))
    return table
