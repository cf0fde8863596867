"""The runs that the page can show, kept up with their archives."""

import contextlib
import os
from collections.abc import Sequence

import numpy as np

from trajstore._analysis.losses import OwnLosses
from trajstore._analysis.stats_reader import NumericWeights
from trajstore._base.progress import Steps
from trajstore._base.types import FrameInfo
from trajstore._history import groups, metrics
from trajstore._history.history import History
from trajstore._history.quota import usage
from trajstore._viewer.answers import Answer, marked
from trajstore._viewer.survey import RunSurvey
from trajstore.errors import NotFoundError, TrajstoreError
from trajstore.trajectory.compare import finding


class ShownRun:
    """One group. Its frames are read only once the page asks about it."""

    def __init__(self, history: History) -> None:
        self.history, self.count, self.survey = history, len(history), RunSurvey()
        self.amendments, self._dropped = history.group.amendments(), history.group.dropped_count()
        self._first = history.group.info(0) if self.count else None
        self._infos: list[FrameInfo] = []
        self._size: tuple[str, int | None] = "", None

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
        self.count, self._first = len(group), first
        if archive is not self.history.archive or not self.count or not len(self.history):
            self.history = history
        return True

    @property
    def version(self) -> str:
        return f"{self.count} {self.amendments}"

    @property
    def parent(self) -> tuple[str | None, str, str] | None:
        """The group, label and id of the frame that this run branched from, or None."""
        found = self._first and self._first.fields.parent
        if not (found and found.is_branch):
            return None
        return groups.group_of(self.history.archive, found), found.label, found.id

    def infos(self) -> list[FrameInfo]:
        self._infos += self.history.group.infos(len(self._infos), self.count)
        return self._infos

    def axis(self) -> tuple[np.ndarray, str]:
        serials = self.history.group.serials()[: self.count]
        return metrics.axis([info.label for info in self.infos()], serials)

    def size(self) -> Steps[int | None]:
        if self._size[0] != (version := self.version):
            self._size = version, (yield from self.history.own_size())
        return self._size[1]

    def curves(self) -> Answer:
        infos = self.infos()
        if self._dropped:
            # The lines go through the dropped frames too, though only the others can be chosen.
            every, serials = (
                self.history.group.with_dropped(),
                self.history.group.serials()[: self.count],
            )
            whole, axis = metrics.axis([info.label for info in every], range(len(every)))
            places, curves = whole[list(serials)], _curves(every)
            for curve in curves:
                curve["whole"] = {"places": whole.tolist(), "values": curve["values"]}
                curve["values"] = [curve["values"][serial] for serial in serials]
        else:
            (places, axis), curves = self.axis(), _curves(infos)
        return {
            "labels": [info.label for info in infos],
            "tags": list(self.history.group.tags().items()),
            "places": places.tolist(),
            "axis": axis,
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
        return {"tensors": list(self.survey.tensors.values())}


def _curves(infos: list[FrameInfo]) -> list[Answer]:
    columns = metrics.columns(infos)
    curves = [_curve(name, column, infos) for name, column in columns.items()]
    if "loss" in columns:
        own = np.array(list(map(OwnLosses().read, infos)))
        if not np.array_equal(own, columns["loss"], equal_nan=True):
            smooth = {"name": "own batches", "family": "loss", "split": "batches"}
            curves.insert(0, smooth | {"better": None, "values": own.tolist()})
    return curves


def _curve(name: str, column: np.ndarray, infos: list[FrameInfo]) -> Answer:
    values, (family, split) = column.tolist(), metrics.family(name)
    for row in np.flatnonzero(~np.isfinite(column)):
        values[row] = marked(values[row]) if name in infos[row].metrics else None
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
    def __init__(self, typed: Sequence[str]) -> None:
        self._typed, self._wanted = typed, finding.archives(typed)
        self._archives = {name: _Archive(name) for name in dict(self._wanted)}
        for name, pattern in self._wanted:
            finding.matching(self._archives[name].history, pattern)
        self.name = next(iter(self._archives.values())).history.name
        self.edition, self.trouble = os.urandom(8).hex(), ""  # a page with another must start over
        self.by_name: dict[str, ShownRun] = {}
        self._name_runs()

    @property
    def files(self) -> list[str]:
        return list(self._archives)

    def follow(self) -> None:
        self.trouble = ""
        if any(map(self._may_grow, self._typed)):
            with contextlib.suppress(TrajstoreError):
                self._wanted = list(dict.fromkeys(self._wanted + finding.archives(self._typed)))
        for name in dict(self._wanted):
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

    def _name_runs(self) -> None:
        runs = [run for one in self._archives.values() for run in one.runs.values()]
        keys = [(run.history.name, run.history.group_name) for run in runs]
        # A name must stay when another group or archive appears, since links hold it.
        starts = [
            os.path.expanduser(one).partition("*")[0] for one in self._typed if self._may_grow(one)
        ]
        if len(self._archives) == 1 and not starts:
            names = finding.distinct([finding.UNNAMED if g is None else g for _, g in keys])
        else:
            others = [(one.history.name, None) for one in self._archives.values()]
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
        names = {
            (run.history.location, run.history.group_name): n for n, run in self.by_name.items()
        }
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
                group, label, frame_id = run.parent
                row["parent"] = self._parent(
                    names.get((run.history.location, group)), label, frame_id
                )
                row["parent"]["name"] = finding.UNNAMED if group is None else group
            rows.append(row)
        files = len(self._archives)
        title = finding.names_for([(self.name, None)])[0] if files == 1 else f"{files} archives"
        return {
            "title": title,
            "written": sum(one.size for one in self._archives.values()),
            "edition": self.edition,
            "trouble": self.trouble,
            "runs": rows,
        }

    def _parent(self, name: str | None, label: str, frame_id: str) -> Answer:
        """Describe a branch's parent frame. Its `run` is None if that frame is gone."""
        group = None if name is None else self.by_name[name].history.group
        at = None if group is None else group.labelled(label)
        is_there = group is not None and at is not None and group.info(at).id == frame_id
        return {"run": name if is_there else None, "label": label}
