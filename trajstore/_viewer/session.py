"""Answering the page's questions. A session is not thread-safe."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trajstore._base.progress import Steps
from trajstore._base.types import checksum
from trajstore._formats.protocol import MovedError
from trajstore._formats.stretches.reading import DroppedError
from trajstore._history import checks
from trajstore._viewer import differences, paths, pictures, timelines
from trajstore._viewer.answers import Answer, marked
from trajstore._viewer.layouts import PictureLayout, Window
from trajstore._viewer.runs import Runs, ShownRun
from trajstore._viewer.tensors import BandReader, ChosenFrame, Pair
from trajstore.errors import NotFoundError, UsageError
from trajstore.trajectory.compare import comparing, finding
from trajstore.trajectory.frames import Frames

Query = Mapping[str, Any]
_JOBS_OF_A_KIND = 3


class ViewerSession:
    def __init__(self, typed: Sequence[str], *, waits: bool = False) -> None:
        """Open the runs, each typed as `ARCHIVE[::GROUP]`. With `waits`, they may come later."""
        self.runs = Runs(typed, waits=waits)
        self.name = self.runs.name
        self._readers = {side: BandReader() for side in "ab"}
        self._jobs: dict[str, dict[str, Steps[Answer] | Answer]] = {}
        self._slow: dict[str, Callable[[Query], Steps[Answer]]] = {
            "table": self._table,
            "survey": self._survey,
            "paths": self._paths,
            "histogram": self._histogram,
            "scalar": lambda query: timelines.scalar(*self._timeline(query)),
            "difference": lambda query: differences.difference(
                *self._places(query), effective=bool(query.get("effective"))
            ),
            "picture": self._picture,
            "close-up": self._picture,
            "cell": self._cell,
        }

    def answer(self, question: str, query: Query, seconds: float = math.inf) -> Answer:
        """Answer a question, or after `seconds` return its `progress` so the page asks again."""
        if question == "runs":
            self.runs.follow()
            found = self.runs.overview()
            version = str(checksum(json.dumps(found).encode()))
            return {"version": version} | ({} if query.get("known") == version else found)
        if query.get("edition", self.runs.edition) != self.runs.edition:
            return {"notice": "A run has started over."}
        try:
            return self._about_frames(question, query, seconds)
        except (DroppedError, MovedError):  # the page's next look at the runs brings it up to date
            return {"notice": "A writer has just dropped or moved a frame, to make room."}

    def _about_frames(self, question: str, query: Query, seconds: float) -> Answer:
        if question in ("curves", "tensors"):
            run = self._run(query.get("run"))
            return run.curves() if question == "curves" else run.tensors()
        if question not in self._slow:
            raise NotFoundError(f"{self.name}: the viewer has no answer to {question!r}.")
        jobs, key = self._jobs.setdefault(question, {}), self.runs.edition + json.dumps(query)
        job = jobs.pop(key, None) or self._slow[question](query)
        deadline, done = time.monotonic() + seconds, 0.0
        try:
            while not isinstance(job, dict) and time.monotonic() <= deadline:
                done = next(job)
        except StopIteration as end:
            job = end.value
        jobs[key] = job
        if len(jobs) > _JOBS_OF_A_KIND:
            del jobs[next(iter(jobs))]
        return job if isinstance(job, dict) else {"progress": done}

    def _run(self, name: Any) -> ShownRun:
        if not isinstance(name, str) or name not in self.runs.by_name:
            raise NotFoundError(f"{self.name}: there is no run {name!r:.80}.")
        return self.runs.by_name[name]

    def _list(self, query: Query, key: str, kind: Any, length: int | None = None) -> list[Any]:
        found = query.get(key)
        is_list = isinstance(found, list | tuple) and len(found) == (length or len(found) or 1)
        if not (found and is_list and all(isinstance(one, kind) for one in found)):
            raise UsageError(f"{self.name}: expected a list as {key!r}, found {found!r:.80}.")
        return list(found)

    def _places(self, query: Query) -> tuple[ChosenFrame, ChosenFrame]:
        def place(name: Any, position: Any) -> ChosenFrame:
            run = self._run(name)
            return ChosenFrame(run.history, run.history.index_in(position, run.count))

        return place(*self._list(query, "a", str | int, 2)), place(
            *self._list(query, "b", str | int, 2)
        )

    def _timeline(self, query: Query) -> tuple[Any, int, str]:
        run = self._run(query.get("run"))
        return run.history.independent_reader(), run.count, str(query.get("tensor"))

    def _survey(self, query: Query) -> Steps[Answer]:
        run = self._run(query.get("run"))
        ends = self._list(query, "x", int | float, 2) if query.get("x") else (-math.inf, math.inf)
        places = None if query.get("brief") else run.places(query.get("axis"))
        yield from run.survey.catch_up(run.history, run.infos())
        return run.survey.findings() if places is None else run.survey.answer(places, *ends)

    def _histogram(self, query: Query) -> Steps[Answer]:
        run = self._run(query.get("run"))
        yield from run.survey.catch_up(run.history, run.infos())
        history, count, name = self._timeline(query)
        return (
            yield from timelines.histogram(history, count, name, run.survey.extreme_frames(name))
        )

    def _paths(self, query: Query) -> Steps[Answer]:
        runs = {name: self._run(name) for name in self._list(query, "runs", str)}
        return paths.paths({name: (run.history, run.count) for name, run in runs.items()})

    def _table(self, query: Query) -> Steps[Answer]:
        names = self._list(query, "runs", str) if "runs" in query else self.runs.by_name
        runs = {name: self._run(name) for name in names}
        if not runs:
            return {"notice": "There are no runs yet."}
        views = [
            finding.Run(name, Frames(run.history, range(run.count))) for name, run in runs.items()
        ]
        sizes = {run.history: run.size for run in runs.values()}
        metric = None if query.get("metric") is None else str(query["metric"])
        mode = str(query.get("mode") or "auto")
        table = yield from comparing.summarize(
            views, metric, mode, lambda history: sizes[history]()
        )
        rows = [
            {"name": one.name, "frame": one.frame, "bytes": one.bytes}
            | {"step": one.step, "epoch": one.epoch}
            | {"best": None if one.best is None else marked(one.best)}
            | {"values": [_setting(one.hyperparameters, name) for name in table.differing]}
            for one in table
        ]
        return {
            "metric": table.metric,
            "mode": table.mode,
            "differing": table.differing,
            "rows": rows,
        }

    def _pair(self, query: Query) -> tuple[Pair, Window]:
        pair = Pair(*self._places(query), str(query.get("tensor")), self._readers)
        if query.get("window") is None:
            return pair, pair.layout.whole
        return pair, _inside(Window(*self._list(query, "window", int, 4)), pair.layout)

    def _picture(self, query: Query) -> Steps[Answer]:
        down, across = (
            checks.whole_number(self.name, "pixels", query.get("pixels", most), 1, 1024)
            for most in pictures.PIXELS
        )
        found = yield from pictures.picture(*self._pair(query), (down, across))
        return found | {key: query.get(key) for key in ("a", "b", "tensor")}

    def _cell(self, query: Query) -> Steps[Answer]:
        side = query.get("side")
        return pictures.cell(*self._pair(query), side if side in ("a", "b") else "delta")


def _setting(values: Mapping[str, Any], name: str) -> str | None:
    return comparing.shown(values[name], 200) if name in values else None


def _inside(window: Window, layout: PictureLayout) -> Window:
    """Move a window inside the tensor, since a link may be older than the tensor's shape."""
    whole = layout.whole
    height, width = (
        min(max(1, own), most) for own, most in zip(window[2:], whole[2:], strict=True)
    )
    top, left = (
        min(max(0, window.top), whole.height - height),
        min(max(0, window.left), whole.width - width),
    )
    return Window(top, left, height, width)
