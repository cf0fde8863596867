"""What the sections share: the runs' frames, timing, and tables."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import trajstore

Frames = list[dict[str, np.ndarray]]
FIVE = ("mlp", "cnn", "transformer", "per_batch", "finetune")


@dataclass(frozen=True)
class Setup:
    quick: bool
    seed: int
    out: Path
    scratch: Path

    @property
    def names(self) -> tuple[str, ...]:
        return ("finetune",) if self.quick else FIVE

    def frames(self, name: str) -> Frames:
        """One run's frames, trained the first time and cached."""
        from benchmarks import large, workloads

        cache = self.out / f"runs-{self.seed}{'-quick' * self.quick}"
        if not (cache / name / "done").exists():
            if name in large.NAMES:
                large.run(name, cache, self.seed)
            else:
                workloads.run(name, cache, self.seed, *((4, 3) if self.quick else ()))
            (cache / name / "done").touch()
        frames = [dict(np.load(file)) for file in sorted((cache / name).glob("*.npz"))]
        return large.typed(name, frames)

    def runs(self) -> Iterator[tuple[str, Frames]]:
        from benchmarks import large

        for name in self.names + (() if self.quick else ("with_adam", *large.NAMES)):
            yield name, self.frames(name)


def raw_bytes(frames: Frames) -> int:
    return sum(array.nbytes for frame in frames for array in frame.values())


def size_of(path: Path) -> int:
    return sum(one.stat().st_size for one in (path, *path.rglob("*")) if one.is_file())


def write(path: Path, frames: Frames, **options: Any) -> Path:
    with trajstore.Trajectory(path, "w", **options) as run:
        for frame in frames:
            run.append(frame)
    return path


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The best of several tries."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


@dataclass
class Table:
    name: str
    title: str
    plotted: bool = True
    rows: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(self, row: str, column: str, value: float) -> None:
        self.rows.setdefault(row, {})[column] = float(value)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    def __str__(self) -> str:
        lines = [["", *self.columns], ["---"] * (1 + len(self.columns))]
        for name, row in self.rows.items():
            lines.append([name, *(_figure(row.get(column)) for column in self.columns)])
        return f"{self.title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def plot(self, path: Path) -> None:
        if not self.plotted:
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 4.5), layout="constrained")
        axes, width = figure.subplots(), 0.85 / len(self.rows)
        for i, (name, row) in enumerate(self.rows.items()):
            heights = [row.get(column, np.nan) for column in self.columns]
            axes.bar(np.arange(len(heights)) + i * width, heights, width, label=name)
        axes.set_xticks(np.arange(len(self.columns)) + 0.425 - width / 2, self.columns)
        axes.set(title=self.title, yscale="log")
        figure.legend(loc="outside right upper", fontsize="small")
        figure.savefig(path, dpi=110)


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
