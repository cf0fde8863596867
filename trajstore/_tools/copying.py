"""Writing chosen frames of an archive, and all that goes with them, into a new one."""

import contextlib
import os
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from trajstore._base import progress as progress_bar
from trajstore._base.base_models import BaseChoice, BaseName
from trajstore._base.types import Description, ModelPart
from trajstore._formats import opening
from trajstore._formats.protocol import GroupReader
from trajstore._frameworks import trials
from trajstore._history import attachments, base_choices, checks, logs
from trajstore._history.history import History
from trajstore._history.quota.rules import Quota
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location
from trajstore._tools import outputs
from trajstore.trajectory.frames import Frames, view_of
from trajstore.trajectory.open_run import ArchiveOptions, OpenRun

_ROWS_AT_ONCE = 1024
_COPIES_IN_MEMORY = 5  # of a frame that is copied whole


class KeptBases:
    """The bases that a copy stands on: the one that was given, or those of its source."""

    def __init__(self, out: Location, given: BaseChoice | bool | None = None) -> None:
        self._out, self._given = out, base_choices.WritersBase(out, given)
        self._opened: dict[tuple[BaseName, ...], BaseChoice | None] = {}
        self.is_refused = given is False or not opening.features_by_name(out).is_packed

    def of(self, frame: StoredFrame) -> BaseChoice | None:
        if self.is_refused:
            return None
        if given := self._given.for_model(None):
            return given
        if (names := tuple(frame.reader.base_models())) not in self._opened:
            if found := frame.reader.open_base_model():
                outputs.refuse_replacing_base(found.name, self._out)
            self._opened[names] = found and base_choices.seen_from(self._out, found)
        return self._opened[names]


@dataclass(frozen=True)
class _CopyOptions(ArchiveOptions):
    planned: Quota | None = None

    def quota(self, title: str) -> Quota:
        return self.planned or super().quota(title)


@dataclass(frozen=True)
class CopyPlan:
    """What a copy holds. `source` stays open, so every copy is of the archive at one moment."""

    source: History
    positions: Mapping[str | None, Sequence[int]]  # by group
    keyframe_interval: int | None
    exact: Mapping[str | None, set[int]] = field(default_factory=dict)
    state_bytes: int = 0  # of the state files that go with the copy
    bases: KeptBases | None = None
    frozen: Collection[str] = ()  # the keys of the weights that those leave to the archive
    max_memory: int | None = None
    lists_dropped: bool = False  # the frames that it lacks keep their metrics in it
    quota: Quota | None = None

    def options(self, tolerance: float | None) -> ArchiveOptions:
        return _CopyOptions(
            tolerance=tolerance,
            keyframe_interval=self.keyframe_interval,
            base=False if self.bases and self.bases.is_refused else None,
            planned=self.quota,
        )

    @property
    def frames(self) -> int:
        return sum(map(len, self.positions.values()))

    def is_exact(self, group: str | None, position: int) -> bool:
        return position in self.exact.get(group, ())


@contextlib.contextmanager
def open_groups(
    location: Location, groups: Iterable[str | None] | None
) -> Iterator[tuple[History, dict[str | None, Frames]]]:
    """Open one reader of the archive, and yield it with the frames of these groups, or of all."""
    with contextlib.closing(History.open(location, None, first=True)) as first:
        runs = {}
        for group in first.archive.group_names() if groups is None else groups:
            checks.group_name(location.name, name := trials.group_name(group))
            history = first.of_group(name)
            runs[history.group_name] = Frames(history, None)
        with contextlib.ExitStack() as stack:
            for run in runs.values():
                stack.enter_context(view_of(run).history.holding_files())
            yield first, runs


def write(
    plan: CopyPlan,
    out: Location,
    tolerance: float | None,
    what: str,
    progress: bool,
    stop_above: float | None = None,
) -> int:
    """Write the planned copy, and return the number of frames written.

    That is all of them, unless the file grew beyond `stop_above` bytes.
    """
    done = 0
    with (
        contextlib.closing(_write_frames(plan, out, tolerance)) as frames,
        progress_bar.counter(plan.frames, what, progress) as advance,
    ):
        for done, _ in enumerate(frames, 1):
            advance(1)
            if stop_above and done < plan.frames and os.path.getsize(out.address) > stop_above:
                return done
    archive = plan.source.archive
    with OpenRun(out, "a") as copy:
        for path in archive.record_paths(own=False):
            copy.writer.write_record(path, attachments.record_to_copy(archive, path), copied=True)
    return done


def _write_frames(
    plan: CopyPlan, out: Location, tolerance: float | None
) -> Generator[None, None, None]:
    for group in plan.positions:
        with OpenRun(out, "a", group, plan.options(tolerance)) as copy:
            yield from write_group(plan, group, copy)


def write_group(plan: CopyPlan, group: str | None, copy: OpenRun) -> Iterator[None]:
    """Copy one group, and yield after each frame."""
    history = plan.source.of_group(group)
    dropped = DroppedFrames(history.group, copy, plan.lists_dropped)
    for at in plan.positions[group]:
        dropped.copy_before(at)
        frame = history.frame(at)
        fits = _COPIES_IN_MEMORY * frame.nbytes <= (plan.max_memory or 0)
        copy.writer.copy(
            frame,
            frame.snapshot() if fits else frame.snapshot_to_copy(),
            exact=plan.is_exact(group, at),
            exact_keys=plan.frozen,
            base=plan.bases.of(frame) if plan.bases else None,
        )
        yield
    copy_notes(history, copy)
    models = history.group.descriptions()
    copy_models(models[-1:] if len(history) else models, copy)


class DroppedFrames:
    """Copies the rows of a group's frames that the copy has no values of, each in its turn."""

    def __init__(self, group: GroupReader, copy: OpenRun, is_wanted: bool) -> None:
        self._group, self._writer, self._is_wanted = group, copy.writer, is_wanted
        self._serials, self._next = group.serials() if is_wanted else (), 0

    def copy_before(self, position: int) -> None:
        if self._is_wanted:
            serial = self._serials[position]
            for start in range(self._next, serial, _ROWS_AT_ONCE):
                stop = min(start + _ROWS_AT_ONCE, serial)
                self._writer.write_dropped(self._group.with_dropped(start, stop))
            self._next = serial + 1


def copy_notes(history: History, copy: OpenRun) -> list[str]:
    """Copy a group's tags, logs and progress, and return the tags whose frames the copy lacks."""
    writer, group, left_out = copy.writer, history.group, []
    for tag, position in group.tags().items():
        if (at := copy.history.group.labelled(group.info(position).label)) is None:
            left_out.append(tag)
        else:
            writer.write_tag(tag, at)  # even one that a later label hides
    copied = {info.id for info in copy.history.group.with_dropped()}
    if blocks := logs.for_a_copy(logs.of_group(group), copied):
        values = sum(len(entry.metrics) for one in blocks for entry in one.entries)
        writer.write_logs(lambda: blocks, values)
    newest = group.info(group.newest()).fields.counts if len(group) else None
    if any(counts := group.progress().at_least(newest)):
        writer.write_progress(counts)
    return left_out


def copy_models(descriptions: list[Description], copy: OpenRun) -> None:
    """Copy the model descriptions that no copied frame has brought along."""
    known = {one.fingerprint for one in copy.history.group.descriptions()}
    if not len(copy.history) or copy.history.archive.features.is_packed:
        for one in (one for one in descriptions if one.fingerprint not in known):
            copy.writer.write_model(ModelPart("", one, {}, None))
