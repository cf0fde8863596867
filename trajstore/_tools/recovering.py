"""Saving what is left of a damaged archive."""

import contextlib
import os
from dataclasses import dataclass, field, replace

from trajstore._base import progress as progress_bar
from trajstore._base.types import Custom, ModelPart, Snapshot
from trajstore._formats import opening
from trajstore._formats.packed.archive import PackedArchive
from trajstore._formats.packed.log.mending import MendingSource
from trajstore._formats.packed.salvage.rebuilding import rebuild_index
from trajstore._formats.protocol import ArchiveReader, FrameReader
from trajstore._history import checks, open_files
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._storage import locations
from trajstore._tools import converting, outputs
from trajstore._tools.verifying import Damage, noting, reason, unreadable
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

    `lost` lists all that is not saved: by name, or where no trace of it is left, by its bytes.
    """
    name, out, report = checks.file_name(source), checks.file_name(out), RecoverReport()
    outputs.refuse_same(name, out)
    path = locations.locate(name)
    open_files.drain(path)
    with contextlib.closing(_open(path, name, report, progress)) as archive:
        with outputs.staged(out, force, ("keras",)) as staged:
            for group in archive.group_names():
                with Trajectory(staged, "a", group) as copy:
                    history = History(path, archive, archive.group(group))
                    _copy_group(history, copy, report, progress)
            with Trajectory(staged, "a") as copy:
                _copy_records(archive, copy, report)
        converting.copy_state_files(path, archive.id, out)
    report.lost = list(dict.fromkeys(report.lost))
    return report


def _open(path: str, name: str, report: RecoverReport, progress: bool) -> ArchiveReader:
    unknown = None
    try:
        if not opening.is_packed(path, name):
            return opening.open_for_reading(path, name, warn=False)
    except FormatError as error:  # its start may be what is gone
        unknown = error
    if unknown and os.path.isdir(path):
        raise unknown
    source = MendingSource(locations.open_source(path, name), warn=False)
    with progress_bar.of_bytes(source.size(), "parity", progress) as advance:
        source.mend_all(advance)
    with progress_bar.of_bytes(source.size(), "searching", progress) as advance:
        index, losses = rebuild_index(source, advance)
    archive = PackedArchive(source, index)
    if unknown and not archive.group_names():
        archive.close()
        raise unknown
    report.lost += [Damage(*loss) for loss in losses]
    return archive


def _copy_group(history: History, copy: Trajectory, report: RecoverReport, progress: bool) -> None:
    group = history.group
    for position in progress_bar.track(range(len(group)), "frames", progress):
        label = None
        try:
            frame = history.frame(position)
            label = frame.label
            frame.reader = group.open(frame.info, explain=False)
            _copy_frame(frame, frame.reader, copy, report)
        except DamageError as error:
            report.lost.append(Damage(reason(error), group.name, label))
    report.lost += [Damage("its records are torn", group.name, one) for one in group.left_out]
    with noting(report.lost, group.name, what="its tags or counts: "):
        for tag in converting.copy_notes(history, copy):
            report.lost.append(Damage(f"the tag {tag!r}, whose frame is lost", group.name))
    with noting(report.lost, group.name, what="a model, but not its frames' weights: "):
        converting.copy_models(group.descriptions(), copy)


def _copy_frame(
    frame: StoredFrame, contents: FrameReader, copy: Trajectory, report: RecoverReport
) -> None:
    def lose(what: str, error: DamageError) -> None:
        message = f"{what}, but not its frames' weights: {reason(error)}"
        report.lost.append(Damage(message, copy.group))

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
    with noting(report.lost):
        for path in archive.record_paths(own=False):
            with noting(report.lost):
                copy._writing().write_record(path, archive.read_record(path) or b"", copied=True)
