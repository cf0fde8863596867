"""What ten times as many groups, branches, sittings or labels cost."""

import random
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import trajstore
from benchmarks.common import Setup, Table, size_of


def measure(setup: Setup) -> Iterator[Table]:
    table, least = Table("growth", "Ten times as many, over one time", plotted=False), 200
    least //= 10 if setup.quick else 1
    for kind in ("groups", "branches", "reopening"):
        small, large = (
            _write(setup.scratch / f"{kind}{n}.tar", kind, n) for n in (least, 10 * least)
        )
        table.add(kind, "CPU", large[0] / small[0])
        table.add(kind, "size", large[1] / small[1])
    small_time, large_time = (
        _find(setup.scratch / f"{n}.tar", n) for n in (25 * least, 250 * least)
    )
    table.add("opening, and finding a label", "CPU", large_time / small_time)
    yield table


def _write(path: Path, kind: str, count: int) -> tuple[float, int]:
    start = time.process_time()
    for i in range(count):
        group = None if kind == "reopening" else f"g{i}"
        parent = (
            trajstore.Trajectory(path, group=f"g{i // 2}")[0] if kind == "branches" and i else None
        )
        with trajstore.Trajectory(path, "a", group, parent=parent) as run:
            run.append({"w": np.full(8, i, "f4")})
    return time.process_time() - start, size_of(path)


def _find(path: Path, count: int) -> float:
    with trajstore.Trajectory(path, "w") as run:
        for i in range(count):
            run.append({"w": i})
    start = time.process_time()
    for label in random.Random(0).choices(range(count), k=300):
        with trajstore.Trajectory(path) as run:
            run.at(str(label))
    return time.process_time() - start
