"""The runs that the page can show, kept up with their archives."""

import contextlib
import glob
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._analysis.losses import OwnLosses
from trajstore._analysis.stats_reader import NumericWeights
from trajstore._base.fields import Parent
from trajstore._base.progress import Steps
from trajstore._base.types import FrameInfo
from trajstore._history import axes, groups, logs, metrics
from trajstore._history.history import History
from trajstore._history.logs import Logged
from trajstore._history.quota import usage
from trajstore._viewer.answers import Answer, marked
from trajstore._viewer.survey import RunSurvey
from trajstore.errors import NotFoundError, TrajstoreError
from trajstore.trajectory.compare import finding

_AWAITED = "there is no such archive. The page waits for it."


class ShownRun:
    """One group. Its frames are read only once the page asks about it."""

    def __init__(self, history: History) -> None:
        self.history, self.count, self.survey = history, len(history), RunSurvey()
        self.amendments, self._dropped = history.group.amendments(), history.group.dropped_count()
        self._first = history.group.info(0) if self.count else None
        self._infos: list[FrameInfo] = []
        self._size: tuple[str, int | None] = "", None
        self._log_count = history.group.log_count()

    def follow(self, history: History) -> bool:
        """Catch up with the archive. Return False if frames that were shown have changed."""
        group, archive = history.group, history.archive
        if group.dropped_count() != self._dropped:  # so the positions mean other frames now
            return False
        first = group.info(0) if len(group) else None
        if self._first and not (
            first and first.id == self._first.id and archive.features.is_packed
        ):
            return False
        if len(group) < self.count:
            return False
        if group.amendments() != self.amendments:
            now = group.infos(0, len(self._infos))
            if [info.id for info in now] != [info.id for info in self._infos]:
                return False
            self._infos, self.amendments = now, group.amendments()
        self.count, self._first, self._log_count = len(group), first, group.log_count()
        if archive is not self.history.archive or not self.count or not len(self.history):
            self.history = history
        return True

    @property
    def version(self) -> str:
        return f"{self.count} {self.amendments} {self._log_count}"

    @property
    def parent(self) -> Parent | None:
        """The frame that this run goes on from: of another group, or of another archive."""
        return self._first.fields.parent if self._first else None

    def infos(self) -> list[FrameInfo]:
        self._infos += self.history.group.infos(len(self._infos), self.count)
        return self._infos

    def _moments(self) -> tuple[list[Logged], list[int]]:
        """Return all that was logged, and the rows of the frames that are shown."""
        group, infos = self.history.group, self.infos()
        moments = logs.of_group(group, None if self._dropped else infos)
        return moments, [at for at, one in enumerate(moments) if one.has_values][: self.count]

    def places(self, axis: Any) -> np.ndarray:
        moments, rows = self._moments()
        offered = axes.of_run(moments)
        return offered.get(str(axis), offered["frame"])[0][rows]

    def size(self) -> Steps[int | None]:
        if self._size[0] != (version := self.version):
            self._size = version, (yield from self.history.own_size())
        return self._size[1]

    def curves(self) -> Answer:
        infos, (moments, rows) = self.infos(), self._moments()
        curves, has_more = _curves(self.history, moments), len(rows) < len(moments)
        # The lines go through the moments without a frame too, though only frames can be chosen.
        for curve in curves if has_more else ():
            curve["whole"], curve["values"] = curve["values"], [curve["values"][at] for at in rows]
        offered = {
            name: {"title": title, "places": places[rows].tolist()}
            | ({"whole": places.tolist()} if has_more else {})
            for name, (places, title) in axes.of_run(moments).items()
        }
        return {
            "labels": [info.label for info in infos],
            "tags": list(self.history.group.tags().items()),
            "axes": offered,
            "metrics": curves,
            "usual": metrics.usual([metrics.columns(infos)]),
            "tolerances": [info.tolerance or 0 for info in infos]
            if any(info.tolerance for info in infos)
            else [],
            "dropped": self._dropped,
        }

    def tensors(self) -> Answer:
        self.infos()  # so that a frame which is superseded later is noticed
        for position in (0, self.count - 1) if self.count else ():  # the survey finds the rest
            weights = NumericWeights(self.history.frame(position).schema, None)
            self.survey.note_tensors(weights, is_last=position == self.count - 1)
        return {"tensors": list(self.survey.tensors.values()), "still": self._still()}

    def _still(self) -> list[str]:
        """List the tensors that are in the last frame as they were in the first."""
        if self.count < 2:
            return []
        first, last = self.history.frame(0), self.history.frame(self.count - 1)
        if first.reader.is_sharded or last.reader.is_sharded:
            return []
        return [
            name
            for name in last
            if name in first
            and first.reader.given_digest(first.slot(name))
            == last.reader.given_digest(last.slot(name))
        ]


def _curves(history: History, moments: list[Logged]) -> list[Answer]:
    columns = metrics.columns(moments)
    curves = [_curve(name, column, moments) for name, column in columns.items()]
    if "loss" in columns and (losses := OwnLosses(history)).are_means:
        own = np.array([losses.read(one.info) if one.info else np.nan for one in moments])
        rows = [one.info is not None for one in moments]
        if not np.array_equal(own[rows], columns["loss"][rows], equal_nan=True):
            smooth = {"name": "own batches", "family": "loss", "split": "batches"}
            curves.insert(0, smooth | {"better": None, "values": own.tolist()})
    return curves


def _curve(name: str, column: np.ndarray, moments: list[Logged]) -> Answer:
    values, (family, split) = column.tolist(), metrics.family(name)
    for row in np.flatnonzero(~np.isfinite(column)):
        values[row] = marked(values[row]) if name in moments[row].metrics else None
    about = {"name": name, "family": family, "split": split}
    return about | {"better": metrics.direction(name), "values": values}


class _Archive:
    def __init__(self, name: str) -> None:
        self.history, self.runs = finding.open_archive(name), dict[str | None, ShownRun]()
        self._seen: tuple[str, int] | None = None
        self.quota = ""  # how much of it is used
        self.follow()

    @property
    def size(self) -> int:
        return self._seen[1] if self._seen else 0

    def follow(self) -> None:
        if self._seen:
            self.history.refresh()
        archive, old = self.history.archive, self.runs
        if self._seen == (seen := (archive.id, archive.size())):
            return
        runs = {}
        for name in archive.group_names():
            own = self.history.of_group(name)
            runs[name] = old[name] if name in old and old[name].follow(own) else ShownRun(own)
        self.runs, self._seen = runs, seen
        self.quota = usage.of_quota(self.history.location, archive.max_size())


class Runs:
    def __init__(self, typed: Sequence[str], *, waits: bool = False) -> None:
        """Open the runs. With `waits`, an archive at a path need not exist yet."""
        self._typed, self._wanted = typed, list[tuple[str, Any]]()
        self._absent = [one for one in typed if waits and _is_absent(one)]
        if there := [one for one in typed if one not in self._absent]:
            self._wanted = finding.archives(there)
        self._archives = {name: _Archive(name) for name in dict(self._wanted)}
        for name, pattern in self._wanted:
            finding.matching(self._archives[name].history, pattern)
        names = (one.history.name for one in self._archives.values())
        self.name = next(names, typed[0].partition("::")[0])
        self.edition, self.trouble = os.urandom(8).hex(), ""  # a page with another must start over
        self.by_name: dict[str, ShownRun] = {}
        self._name_runs()

    @property
    def files(self) -> list[str]:
        return list(self._archives)

    def follow(self) -> None:
        self.trouble = ""
        for one in (one for one in self._typed if self._may_grow(one) or one in self._absent):
            with contextlib.suppress(TrajstoreError):
                self._wanted = list(dict.fromkeys(self._wanted + finding.archives([one])))
        if not self._wanted:
            self.trouble = f"{self.name}: {_AWAITED}"
        for name in dict(self._wanted):
            if _is_absent(name):  # it may come back, as when it is being replaced
                self._archives.pop(name, None)
                if not any(map(self._may_grow, self._typed)):
                    self.trouble = f"{name}: {_AWAITED}"
                continue
            try:
                if name in self._archives:
                    self._archives[name].follow()
                else:
                    self._archives[name] = _Archive(name)
            except TrajstoreError as error:
                self.trouble = str(error)
        old = self.by_name
        self._name_runs()
        # A run that has gone, or has started over, is no longer the same object.
        if any(self.by_name.get(name) is not run for name, run in old.items()):
            self.edition = os.urandom(8).hex()

    @staticmethod
    def _may_grow(typed: str) -> bool:
        return "*" in typed.partition("::")[0] and "://" not in typed

    def _awaited(self) -> set[str]:
        paths = (os.path.expanduser(one.partition("::")[0]) for one in self._absent)
        return {one for one in paths if one not in dict(self._wanted)}

    def _name_runs(self) -> None:
        runs = [run for one in self._archives.values() for run in one.runs.values()]
        keys = [(run.history.name, run.history.group_name) for run in runs]
        # A name must stay when another group or archive appears, since links hold it.
        starts = [
            os.path.expanduser(one).partition("*")[0] for one in self._typed if self._may_grow(one)
        ]
        if len(dict(self._wanted)) + len(self._awaited()) == 1 and not starts:
            names = finding.distinct([finding.UNNAMED if g is None else g for _, g in keys])
        else:
            others = [(one.history.name, None) for one in self._archives.values()]
            gone = (name for name in dict(self._wanted) if name not in self._archives)
            others += [(name, None) for name in (*gone, *self._awaited())]
            names = finding.names_for([*keys, *others, *((f"{one}*", None) for one in starts)])
            names = names[: len(keys)]
        self.by_name = dict(zip(names, runs, strict=True))

    def asked_for(self) -> list[str]:
        found: set[ShownRun] = set()
        for name, pattern in self._wanted:
            with contextlib.suppress(NotFoundError, KeyError):
                archive = self._archives[name]
                found.update(
                    map(archive.runs.__getitem__, finding.matching(archive.history, pattern))
                )
        return [name for name, run in self.by_name.items() if run in found]

    def overview(self) -> Answer:
        quotas = {one.history.location: one.quota for one in self._archives.values()}
        asked, rows = set(self.asked_for()), []
        for name, run in self.by_name.items():
            row: Answer = {
                "name": name,
                "count": run.count,
                "version": run.version,
                "asked": name in asked,
            }
            row["tensors"], row["quota"] = (
                len(run.survey.tensors),
                quotas.get(run.history.location, ""),
            )
            if run.parent:
                row["parent"] = self._parent(run, run.parent)
            rows.append(row)
        files = len(self._archives)
        title = finding.names_for([(self.name, None)])[0] if files <= 1 else f"{files} archives"
        return {
            "title": title,
            "written": sum(one.size for one in self._archives.values()),
            "edition": self.edition,
            "trouble": self.trouble,
            "runs": rows,
        }

    def _parent(self, run: ShownRun, parent: Parent) -> Answer:
        """Describe a branch's parent frame. Its `run` is None if no run that is shown has it."""
        for name, other in self.by_name.items():
            at = None if other is run else other.history.group.labelled(parent.label)
            if at is not None and other.history.group.info(at).id == parent.id:
                return {"run": name, "name": name, "label": parent.label}
        if not parent.is_branch:
            return {"run": None, "name": "another archive", "label": parent.label}
        group = groups.group_of(run.history.archive, parent)
        name = finding.UNNAMED if group is None else group
        return {"run": None, "name": name, "label": f"{parent.label}, which is no longer there"}


def _is_absent(typed: str) -> bool:
    """Whether what was typed names a path, or a pattern of paths, with no file."""
    if "://" in typed:
        return False
    paths = [os.path.expanduser(one) for one in (typed, typed.rpartition("::")[0]) if one]
    return not any(os.path.exists(one) or glob.glob(one, recursive=True) for one in paths)
