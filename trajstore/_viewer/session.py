"""Answers the page's questions about one archive. For one thread only."""

import math
import os
import time
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from trajstore._analysis import metrics
from trajstore._analysis.losses import OwnLosses
from trajstore._analysis.stats_reader import NumericWeights
from trajstore._base.progress import Steps
from trajstore._base.types import FrameInfo
from trajstore._history import checks
from trajstore._history.history import overview
from trajstore._viewer import background_jobs, pictures
from trajstore._viewer.background_jobs import Answer
from trajstore.errors import NotFoundError, UsageError
from trajstore.trajectory import Trajectory

Query = Mapping[str, Any]
_JOBS = 12


class Session:
    def __init__(self, name: str, group: str | None) -> None:
        self.name = name
        if group is None and None not in (names := overview(name)[0]):
            group = next(iter(names), None)
        self._first = group
        self._groups = {group: _Group(Trajectory(name, group=group))}

    def answer(self, question: str, query: Query, seconds: float = math.inf) -> Answer:
        """One that takes longer than `seconds` gives its `progress`, and is asked again."""
        name = query.get("group", self._first)
        if not isinstance(name, str | None):
            raise UsageError(f"{self.name}: expected a group's name, found {name!r}.")
        if name not in self._groups:
            self._groups[name] = _Group(Trajectory(self.name, group=name))
        group = self._groups[name]
        if question == "overview":
            if not group.follow():
                group = self._groups[name] = _Group(group.run)
            return group.overview(query)
        return group.answer(question, query, seconds)


class _Group:
    def __init__(self, run: Trajectory) -> None:
        self.run, self._history = run, run._history
        self._edition = os.urandom(8).hex()  # a page that holds another must start over
        self._archive, self._size = self._history.archive, self._history.archive.size()
        self._amendments = self._history.group.amendments()
        self._infos: list[FrameInfo] = []
        self._own_losses, self._losses = OwnLosses(), np.empty(0)
        self._jobs: dict[Hashable, Steps[Answer] | Answer] = {}
        self._survey = background_jobs.Survey(self._history.independent_reader())
        self._pictures = self._history.independent_reader()
        self._take_in()

    def follow(self) -> bool:
        """False if frames that were shown are no longer the same."""
        self.run.refresh()
        archive, group = self._history.archive, self._history.group
        grew, self._size = archive.size() != self._size, archive.size()
        if archive is not self._archive:  # keras_gtar's layout is opened anew each time
            return archive.id == self._archive.id and not grew
        if group.amendments() != self._amendments:
            self._amendments = group.amendments()
            now = group.infos(0, len(self._infos))
            if [info.id for info in now] != [info.id for info in self._infos]:
                return False
        self._take_in()
        return True

    def _take_in(self) -> None:
        new = self._history.group.infos(len(self._infos))
        if self._infos and not new:
            return
        self._infos += new
        self._losses = np.append(self._losses, list(map(self._own_losses.read, new)))
        labels = [info.label for info in self._infos]
        self._places, self._axis = metrics.axis(labels, range(len(labels)))
        for position in (-1, 0) if new else ():  # the survey finds those in between
            self._survey.note_tensors(
                NumericWeights(self._history.frame(position % len(labels)).schema, None)
            )

    def overview(self, query: Query) -> Answer:
        groups, count = self._archive.group_names(), len(self._infos)
        version = f"{self._edition} {count} {len(groups)} {len(self._survey.tensors)}"
        if query.get("known") == version:
            return {"version": version}
        columns = metrics.columns(self._infos)
        smeared = "loss" in columns and not np.array_equal(self._losses, columns["loss"], True)
        return {
            "version": version,
            "edition": self._edition,
            "title": os.path.basename(self._history.name.rstrip("/")),
            "groups": groups,
            "group": self.run.group,
            "labels": [info.label for info in self._infos],
            "places": self._places.tolist(),
            "axis": self._axis,
            "metrics": [[name, self._marked(name, column)] for name, column in columns.items()],
            "losses": self._losses.tolist() if smeared else None,
            "tensors": list(self._survey.tensors.values()),
        }

    def _marked(self, name: str, column: np.ndarray) -> list[float | str]:
        """A value that is not finite goes as text, since null stands for none."""
        values = column.tolist()
        for row in np.flatnonzero(~np.isfinite(column)):
            if name in self._infos[row].metrics:
                values[row] = str(values[row])
        return list(values)

    def answer(self, question: str, query: Query, seconds: float) -> Answer:
        history, count = self._history, query.get("count")
        # A slow answer keeps the count that it began with, or a growing run would starve it.
        everything = range(len(self._infos))[: count if isinstance(count, int) else None]

        def position(key: str) -> int:
            return history.index_in(query.get(key), len(everything))

        name = str(query.get("tensor"))
        if query.get("edition", self._edition) != self._edition:
            return {"notice": "The run has started over."}
        if question == "values":
            row = checks.whole_number(history.name, "row", query.get("row", 0), 0)
            most = query.get("most", pictures.WINDOW)
            most = checks.whole_number(history.name, "most", most, 64, pictures.WINDOW)
            frame = self._pictures.frame(position("frame"))
            return pictures.window(frame, name, row, most)
        own, places = history.independent_reader, self._places
        if question == "survey":
            return self._job((question, len(places)), seconds, self._survey.catch_up(places))
        if question == "path":
            return self._job(
                (question, everything), seconds, background_jobs.path(own(), everything)
            )
        if question == "histogram":
            steps = pictures.histogram(own(), everything, name)
            return self._job((question, name, everything), seconds, steps)
        if question == "difference":
            a, b = position("a"), position("b")
            return self._job((question, a, b), seconds, background_jobs.difference(history, a, b))
        raise NotFoundError(f"{history.name}: the viewer has no answer to {question!r}.")

    def _job(self, key: Hashable, seconds: float, steps: Steps[Answer]) -> Answer:
        job = self._jobs.pop(key, None) or steps
        deadline, done = time.monotonic() + seconds, 0.0
        try:
            while not isinstance(job, dict):
                done = next(job)
                if time.monotonic() > deadline:
                    break
        except StopIteration as end:
            job = end.value
        self._jobs[key] = job
        if len(self._jobs) > _JOBS:
            del self._jobs[next(iter(self._jobs))]
        return job if isinstance(job, dict) else {"progress": done}
