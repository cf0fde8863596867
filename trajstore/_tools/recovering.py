"""Saving what is left of a damaged archive."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trajstore._base import on_disk
from trajstore._base import progress as progress_bar
from trajstore._base.types import Custom, FrameInfo, ModelPart, NewFrame, Snapshot
from trajstore._formats import opening
from trajstore._formats.packed.archive import PackedArchive
from trajstore._formats.packed.log.mending import MendingSource
from trajstore._formats.packed.salvage.rebuilding import rebuild_index
from trajstore._formats.protocol import ArchiveReader, GroupReader
from trajstore._formats.sharded.parts import Parts
from trajstore._formats.stretches import salvage
from trajstore._formats.stretches.places import Folder, may_have_any
from trajstore._formats.stretches.reading import StretchedArchive, StretchFiles, has_stretches
from trajstore._history import attachments, decodable, frozen, open_files
from trajstore._history.history import History
from trajstore._history.state_files import names as state_names
from trajstore._history.state_files import owners, writing
from trajstore._history.state_files.names import StateFile
from trajstore._history.stored import StoredFrame
from trajstore._storage import files, local
from trajstore._storage.location import Location
from trajstore._tools import archive_outputs, copying, outputs
from trajstore._tools.verifying import Damage, damaged_tensors, noting, reason
from trajstore.errors import BaseModelError, DamageError, FormatError, TrajstoreError
from trajstore.trajectory.open_run import OpenRun

_States = dict[str, StateFile]  # of one group, oldest first, by their frames' ids


@dataclass
class RecoverReport:
    """What `recover` saved, and what it could not.

    Attributes:
        frames: The number of frames that were saved.
        lost: A `Damage` for everything that was not. What left no trace of its name is described by
            its place in the file.

    Example:
        for damage in trajstore.recover("run.tar", "saved.tar").lost:
            print(damage.message)
    """

    frames: int = 0
    lost: list[Damage] = field(default_factory=list)


def recover(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    force: bool = False,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> RecoverReport:
    """Copy every frame of a damaged archive that can still be decoded.

    Args:
        source: The path or URL of the damaged archive, which is not changed.
        out: The path or URL of the copy.
        force: Whether to replace an existing `out`.
        progress: Whether to show a progress bar.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.

    Returns:
        A `RecoverReport`, which lists what was lost.

    Example:
        report = trajstore.recover("run.tar", "saved.tar")
        print(report.frames, report.lost)
    """
    location, target = (Location.of(one, storage_options) for one in (source, out))
    report = RecoverReport()
    archive_outputs.refuse_group_in_name(target)
    outputs.refuse_same(location, target)
    open_files.drain(location)
    with contextlib.closing(_open(location, report, progress)) as archive:
        states = _states_by_group(location, archive, report)
        bases = copying.KeptBases(target)
        with archive_outputs.staged(location, target, force, on_disk=False) as staged:
            for group in dict.fromkeys((*archive.group_names(), *states)):
                with OpenRun(staged, "a", group) as copy:
                    history = History(location, archive, archive.group(group))
                    _copy_group(history, states.get(group, {}), copy, bases, report, progress)
            with OpenRun(staged, "a") as copy:
                _copy_records(archive, copy, report)
            _copy_states(states, staged, report)
    report.lost = list(dict.fromkeys(report.lost))
    return report


def _open(location: Location, report: RecoverReport, progress: bool) -> ArchiveReader:
    unknown = None
    try:
        if not opening.is_packed(location):
            return opening.open_for_reading(location, warn=False)
    except FormatError as error:  # its start may be what is gone
        unknown = error
    if unknown and os.path.isdir(location.address):
        raise unknown
    missing: list[str] = []
    source = MendingSource(files.open_source(location, missing), warn=False)
    with progress_bar.of_bytes(source.size(), "parity", progress) as advance:
        source.mend_all(advance)
    with progress_bar.of_bytes(source.size(), "searching", progress) as advance:
        index, losses = rebuild_index(source, advance)
    # What a part has lost shows in the frames that need it.
    parts = Parts(location, lambda part: _open(part, RecoverReport(), progress))
    main = PackedArchive(source, opening.shared_by(location), index, joiner=parts)
    archive: ArchiveReader = main
    folder = Folder(location, main.id)
    if has_stretches(main) or (losses and may_have_any(location) and folder.catalogue()):
        archive = StretchedArchive(StretchFiles(main, folder, False), parts)
        # Of its own file only the frames' values count, and those tell of their damage themselves.
        losses = salvage.load_catalogue(archive, missing)
    if unknown and not archive.group_names():
        archive.close()
        raise unknown
    report.lost += [*(Damage(*loss) for loss in losses), *map(Damage, missing)]
    return archive


def _infos(group: GroupReader) -> Iterator[tuple[int, FrameInfo]]:
    """Yield the position and info of each frame whose info can be read."""
    for position in range(len(group)):
        with contextlib.suppress(DamageError):
            yield position, group.info(position)


def _lose_state(file: StateFile, why: str, report: RecoverReport) -> None:
    report.lost.append(Damage(f"the training state in {file.name}: {why}"))


def _states_by_group(
    location: Location, archive: ArchiveReader, report: RecoverReport
) -> dict[str | None, _States]:
    found: dict[str | None, _States] = {}
    if not (files := owners.of_archive(location, archive.id)):
        return found
    names = archive.group_names()
    homes = {info.id: name for name in names for _, info in _infos(archive.group(name))}
    by_mark = {state_names.group_mark(archive.group(name).key): name for name in (None, *names)}
    ours = owners.Owners(location, archive.id, files).ours() if archive.id else files
    for file in files:
        if file.frame_id in homes:
            found.setdefault(homes[file.frame_id], {})[file.frame_id] = file
        elif file.archive != location and file not in ours:
            continue  # a copy of the archive has trained on
        # Without the archive's id, it may be left from one that this archive replaced.
        elif archive.id and file.group_mark in by_mark:
            found.setdefault(by_mark[file.group_mark], {})[file.frame_id] = file
        else:
            why = "its frame and its group are lost. Keep that file: it opens as an archive"
            _lose_state(file, why, report)
    return found


@contextlib.contextmanager
def _opened_state(
    file: StateFile, home: GroupReader, report: RecoverReport
) -> Iterator[tuple[StoredFrame, NewFrame] | None]:
    """Yield a state file's frame with its frozen weights, and what the file itself holds.

    If it is damaged, report that and yield None.
    """
    with contextlib.ExitStack() as stack:
        found = None
        try:
            archive = _open(file.location, RecoverReport(), False)
            stack.callback(archive.close)
            group = archive.group(next(iter(archive.group_names()), None))
            if not len(group) or group.info(0).id != file.frame_id:
                raise DamageError("its frame is not in it")
            frame = History(file.location, archive, group).frame(0)
            frame.reader = group.open(frame.info, explain=False)
            if (contents := writing.as_new(frame)).snapshot.is_lazy:
                decodable.require(frame.reader)
            if frozen.is_left_out(frame):
                frame = frozen.put_back(frame, home, (info for _, info in _infos(home)))
            found = frame, contents
        except TrajstoreError as error:
            why = reason(error) if isinstance(error, DamageError) else str(error)
            _lose_state(file, why.removeprefix(f"{file.name}: "), report)
        yield found


def _copy_from_state(
    file: StateFile,
    home: GroupReader,
    info: FrameInfo | None,
    copy: OpenRun,
    report: RecoverReport,
) -> bool:
    """Copy a damaged frame from its state file, which has all of it. Return whether that worked.

    `info` is what the archive still has of the frame.
    """
    with _opened_state(file, home, report) as found:
        if not found:
            return False
        frame, whole = found[0], found[0].snapshot_to_copy()
        if info and info.time is not None:
            frame.info = replace(info, tolerance=None)
        with_state = info and info.has_state
        copy.writer.copy(frame, whole if with_state else whole.without_state())
        copy.writer.wait()  # before the file is closed
        report.frames += 1
        return True


def _places_of_missing(
    group: GroupReader, states: _States, report: RecoverReport
) -> dict[int, list[StateFile]]:
    """Find the state files of frames that left no trace, by the position to insert them at."""
    places: dict[int, list[StateFile]] = {}
    infos = dict(_infos(group)) if states else {}
    ids, place = {info.id for info in infos.values()}, 0
    for file in (one for one in states.values() if one.frame_id not in ids):
        with _opened_state(file, group, report) as found:
            if not found:
                continue
            own = found[0].info
        earlier = [at for at, info in infos.items() if (info.time or 0) <= (own.time or math.inf)]
        namesakes = [at for at, info in infos.items() if info.label == own.label]
        if not namesakes:
            place = max(place, max(earlier, default=-1) + 1)
            places.setdefault(place, []).append(file)
        elif namesakes[0] in earlier:  # else its frame was superseded
            why = f"another frame has its label {own.label!r}. It opens as an archive"
            _lose_state(file, why, report)
    return places


def _copy_states(states: dict[str | None, _States], out: Location, report: RecoverReport) -> None:
    """Write the state files afresh beside the copy, so that no damage comes along."""
    if not states:
        return
    if not opening.features_by_name(out).is_packed:
        for file in (file for found in states.values() for file in found.values()):
            _lose_state(file, "keras_gtar's layout holds none. Recover to a .tar", report)
        return
    with contextlib.closing(opening.open_for_reading(out)) as copy:
        for group, of_group in states.items():
            infos = {info.id: info for info in copy.group(group).infos()}
            for file in (one for one in of_group.values() if one.frame_id in infos):
                with _opened_state(file, copy.group(group), report) as found:
                    if not found:
                        continue
                    whole = found[1]
                    if whole.info.time is None:  # its own row is lost
                        whole = replace(whole, info=replace(infos[file.frame_id], tolerance=None))
                    new = replace(
                        file,
                        archive=out,
                        archive_mark=state_names.archive_mark(copy.id),
                        group_mark=state_names.group_mark(group),
                    )
                    with local.os_errors(out.name, "write its training states"):
                        writing.write_file(new, whole)


def _copy_group(
    history: History,
    states: _States,
    copy: OpenRun,
    bases: copying.KeptBases,
    report: RecoverReport,
    progress: bool,
) -> None:
    group = history.group
    missing = _places_of_missing(group, states, report)
    decoded = decodable.of_group(group)
    dropped = copying.DroppedFrames(group, copy, group.dropped_count() > 0)
    for position in progress_bar.track(range(len(group)), "frames", progress):
        failures = next(decoded)
        with noting(report.lost, group.name, what="the metrics of dropped frames: "):
            dropped.copy_before(position)
        for file in missing.pop(position, ()):
            _copy_from_state(file, group, None, copy, report)
        info = None
        try:
            frame = history.frame(position)
            info = frame.info
            frame.reader = group.open(info, explain=False)
            lost = _copy_frame(frame, failures, copy, bases, report)
        except DamageError as error:
            lost = Damage(reason(error), group.name, info.label if info else None)
        twin = states.get(info.id) if info else None
        if lost and not (twin and _copy_from_state(twin, group, info, copy, report)):
            report.lost.append(lost)
    for file in missing.pop(len(group), ()):
        _copy_from_state(file, group, None, copy, report)
    report.lost += [Damage("its records are torn", group.name, one) for one in group.left_out]
    with noting(report.lost, group.name, what="its tags or counts: "):
        for tag in copying.copy_notes(history, copy):
            report.lost.append(Damage(f"the tag {tag!r}, whose frame is lost", group.name))
    with noting(report.lost, group.name, what="a model, but not its frames' weights: "):
        copying.copy_models(group.descriptions(), copy)


def _copy_frame(
    frame: StoredFrame,
    failures: decodable.Failures,
    copy: OpenRun,
    bases: copying.KeptBases,
    report: RecoverReport,
) -> Damage | None:
    """Copy a frame and return None, or return the damage that prevents it."""

    def lose(what: str, error: DamageError) -> None:
        message = f"{what}, but not its frames' weights: {reason(error)}"
        report.lost.append(Damage(message, copy.history.group_name))

    def readable(custom: Custom) -> Custom:
        try:
            custom.pickle()
        except DamageError as error:
            lose(f"the pickle of {custom.name!r}", error)
            return replace(custom, pickle=lambda: None)
        return custom

    for error in (one for one in failures.values() if isinstance(one, BaseModelError)):
        raise error  # nothing is lost, so the copy must not be made without it
    contents = frame.reader
    if hit := damaged_tensors(failures):
        return Damage(next(iter(hit.values())), copy.history.group_name, frame.label, tuple(hit))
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
    slots = range(len(contents.schema.tensors))
    values = map(contents.unread, slots) if frame.is_large else contents.read(slots)
    snapshot = Snapshot(contents.schema, on_disk.as_arrays(values), tuple(models))
    copy.writer.copy(frame, snapshot, base=bases.of(frame))
    report.frames += 1
    return None


def _copy_records(archive: ArchiveReader, copy: OpenRun, report: RecoverReport) -> None:
    with noting(report.lost):
        for path in archive.record_paths(own=False):
            with noting(report.lost):
                copy.writer.write_record(
                    path, attachments.record_to_copy(archive, path), copied=True
                )
