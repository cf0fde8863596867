"""The viewer in Chromium, on a long run and on a heavy one. Both are of a 100 MB model."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import trajstore
from benchmarks.common import Setup, Table, seconds
from tests.support import browser
from trajstore._history.requests import About

# From the event to the frame that is painted after the images are drawn.
_STEP = """async (frame) => {
  const start = performance.now();
  slider.value = frame;
  slider.dispatchEvent(new Event("input"));
  await null;
  while (waiting().some((one) => one.question === "picture")) await pause(1);
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
  return performance.now() - start;
}"""
# When each panel was first drawn, since the address was asked for.
_WATCH = """window.times = {};
setInterval(() => {
  for (const [name, panel] of [["curves", "curves"], ["tensor", "image-b"], ["map", "changes"]]) {
    if (document.querySelector(`#${panel} .chart`)?.chart?.x) times[name] ??= performance.now();
  }
}, 10);"""


def measure(setup: Setup) -> Iterator[Table]:
    table = Table("viewer", "The viewer, in milliseconds", plotted=False)
    runs = (
        {"40 frames": (40, 2)}
        if setup.quick
        else {"10,000 frames": (10_000, 0), "100 frames": (100, 24)}
    )
    for name, (frames, moving) in runs.items():
        path = _write(setup.scratch / "run.tar", frames, moving, 64 if setup.quick else 1024)
        table.add(
            "`stats()`", name, 1e3 * seconds(lambda at=path: trajstore.Trajectory(at).stats())
        )
        with browser.chromium() as chromium, browser.viewer(path) as address:
            page = chromium.new_page(viewport={"width": 1400, "height": 1500})
            for row, value in _look(page, address, frames):
                table.add(row, name, value)
    yield table


def _write(path: Path, frames: int, moving: int, width: int) -> Path:
    """A head that always moves, over 24 square layers of which so many do."""
    rng = np.random.default_rng(0)
    shapes = {"head/kernel": (width, width // 4)}
    shapes |= {f"layer_{i}/kernel": (width, width) for i in range(24)}
    noise = rng.normal(0, 1e-4, 2 * width * width).astype("f4")
    with trajstore.Trajectory(path, "w") as run:
        weights = {name: rng.normal(0, 0.05, shape).astype("f4") for name, shape in shapes.items()}
        snapshot = run._run.capturer.snapshot(weights)
        for i in range(frames):
            arrays = list(snapshot.arrays)
            for slot in range(1 + moving):
                step = noise[rng.integers(width * width) :][: arrays[slot].size]
                arrays[slot] = arrays[slot] + step.reshape(arrays[slot].shape)
            # Past `append`, which would copy the frozen layers ten thousand times.
            snapshot = replace(snapshot, arrays=tuple(arrays))
            metrics = {"loss": 9 / (9 + i) + rng.random() / 99, "accuracy": i / frames}
            run._run.writer.append(lambda taken=snapshot: taken, About(metrics=metrics))
    return path


def _look(page: Any, address: str, frames: int) -> Iterator[tuple[str, float]]:
    def steps(positions: Any) -> list[float]:
        return [page.evaluate(_STEP, int(position)) for position in positions]

    page.add_init_script(_WATCH)
    page.goto(address, wait_until="commit")
    page.wait_for_function("() => times.tensor && times.curves")
    busy = steps(range(frames - 2, frames - 12, -1))
    page.wait_for_function("() => times.map", timeout=600_000)
    browser.settle(page)
    times = page.evaluate("({ ...times, all: performance.now() })")
    yield "until the curves", times["curves"]
    yield "until a whole tensor", times["tensor"]
    yield "until the map and the findings", times["map"]
    yield "until every panel", times["all"]
    yield "a step back while the other panels load, the slowest", max(busy)
    page.evaluate(
        "(name) => showTensor(name)", "layer_0/kernel" if frames < 1000 else "head/kernel"
    )
    steps([0])  # the first look at a tensor reads both of its frames
    jumps = steps(np.random.default_rng(0).integers(0, frames, 30))
    yield "a step forward, the median", statistics.median(steps(range(30)))
    yield "a jump to any frame, the median", statistics.median(jumps)
    yield "a jump to any frame, the slowest", max(jumps)
