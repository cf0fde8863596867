"""Saving what is left of a damaged archive."""

import contextlib
import os
from dataclasses import dataclass, field, replace

from trajstore._base import progress as progress_bar
from trajstore._base.types import Custom, ModelPart, Snapshot
from trajstore._formats import opening
from trajstore._formats.packed.archive import PackedArchive
from trajstore._formats.protocol import ArchiveReader, FrameReader
from trajstore._history import checks
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._storage import locations
from trajstore._tools import converting, outputs
from trajstore._tools.verifying import Damage, reason, unreadable
from trajstore.errors import DamageError, FormatError
from trajstore.trajectory import Trajectory


@dataclass
class RecoverReport:
    frames: int = 0
    lost: list[Damage] = field(default_factory=list)


def recover(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    force: bool = False,
    progress: bool = False,
) -> RecoverReport:
    """Write every frame that can still be decoded to `out`. Never touches `source`.

    `lost` lists what is known to be gone. A frame of which no trace is left cannot be listed.
    """
    name, out, report = checks.file_name(source), checks.file_name(out), RecoverReport()
    outputs.refuse_same(name, out)
    path = locations.locate(name)
    with (
        outputs.staged(out, force, ("keras",)) as staged,
        contextlib.closing(_open(path, name, progress)) as archive,
    ):
        for group in archive.group_names():
            with Trajectory(staged, "a", group) as copy:
                _copy_group(History(path, archive, archive.group(group)), copy, report, progress)
        with Trajectory(staged, "a") as copy:
            _copy_records(archive, copy, report)
    return report


def _open(path: str, name: str, progress: bool) -> ArchiveReader:
    foreign = None
    try:
        if not opening.is_packed(path, name):
            return opening.open_for_reading(path, name)
    except FormatError as error:  # its start may be what is gone
        foreign = error
    if foreign and os.path.isdir(path):
        raise foreign
    file = locations.open_source(path, name)
    with progress_bar.of_bytes(file.size(), "searching", progress) as advance:
        archive = PackedArchive.salvaged(file, advance)
    if foreign and not archive.group_names():
        archive.close()
        raise foreign
    return archive


def _copy_group(history: History, copy: Trajectory, report: RecoverReport, progress: bool) -> None:
    group = history.group
    for position in progress_bar.track(range(len(group)), "frames", progress):
        label = None
        try:
            frame = history.frame(position)
            label = frame.label
            _copy_frame(frame, group.open(frame.info, explain=False), copy, report)
        except DamageError as error:
            report.lost.append(Damage(reason(error), group.name, label))
    try:
        converting.copy_notes(history, copy)
    except DamageError as error:
        report.lost.append(Damage(f"tags or counts: {reason(error)}", group.name))


def _copy_frame(
    frame: StoredFrame, contents: FrameReader, copy: Trajectory, report: RecoverReport
) -> None:
    def lose(what: str, error: DamageError) -> None:
        damage = Damage(f"{what}, but not its frames' weights: {reason(error)}", copy.group)
        if damage not in report.lost:
            report.lost.append(damage)

    def readable(custom: Custom) -> Custom:
        try:
            custom.pickle()
        except DamageError as error:
            lose(f"the pickle of {custom.name!r}", error)
            return replace(custom, pickle=lambda: None)
        return custom

    if hit := unreadable(contents):
        report.lost.append(Damage(next(iter(hit.values())), copy.group, frame.label, tuple(hit)))
        return
    models: list[ModelPart] = []
    try:
        for part in contents.models():
            description, training = (
                one and replace(one, customs=tuple(map(readable, one.customs)))
                for one in (part.description, part.training)
            )
            models.append(replace(part, description=description, training=training))  # type: ignore[arg-type]
    except DamageError as error:
        lose("a model", error)
    arrays = tuple(contents.read(range(len(contents.schema.tensors))))
    copy._writing().copy(frame, Snapshot(contents.schema, arrays, tuple(models)))
    report.frames += 1


def _copy_records(archive: ArchiveReader, copy: Trajectory, report: RecoverReport) -> None:
    paths: list[str] = []
    try:
        paths = archive.record_paths(own=False)
    except DamageError as error:
        report.lost.append(Damage(reason(error)))
    for path in paths:
        try:
            copy._writing().write_record(path, archive.read_record(path) or b"", copied=True)
        except DamageError as error:
            report.lost.append(Damage(reason(error)))
