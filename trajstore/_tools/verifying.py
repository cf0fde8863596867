"""Checking every byte of an archive."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trajstore._base import progress as progress_bar
from trajstore._base.base_models import BaseName
from trajstore._formats import opening
from trajstore._formats.packed.archive import PackedArchive
from trajstore._formats.packed.log import audit, commits
from trajstore._formats.packed.log.mending import MendingSource
from trajstore._formats.packed.salvage.rebuilding import rebuild_index
from trajstore._formats.protocol import ArchiveReader, GroupReader, MovedError
from trajstore._formats.sharded import places
from trajstore._formats.stretches.reading import DroppedError, StretchedArchive
from trajstore._history import decodable, open_files
from trajstore._history.state_files import names
from trajstore._history.state_files.names import StateFile
from trajstore._history.state_files.owners import of_archive
from trajstore._storage import files
from trajstore._storage.connections import has_neighbours
from trajstore._storage.continued import Continued
from trajstore._storage.location import Location
from trajstore._storage.protocol import Source
from trajstore.errors import BaseModelError, DamageError, MissingFileError, TrajstoreError
from trajstore.trajectory.open_run import Base, with_settings


@dataclass(frozen=True)
class Damage:
    """One fault that `verify` or `recover` found.

    Attributes:
        message: What is wrong, and where.
        group: The group of the frame that is hit; None for the unnamed group, or if no frame is.
        frame: That frame's label, or None if no frame's values are hit.
        tensors: The names of the tensors that are hit.
        mendable: Whether the fault loses nothing, so that `recover` makes a whole copy without it.

    Example:
        serious = [damage for damage in trajstore.verify("run.tar").damage if not damage.mendable]
    """

    message: str
    group: str | None = None
    frame: str | None = None
    tensors: tuple[str, ...] = ()
    mendable: bool = False


@dataclass
class VerifyReport:
    """What `verify` found.

    Attributes:
        frames: The number of frames that were checked.
        damage: A `Damage` for each fault.
        notes: Remarks on what is unusual, but is not damage.
        bases: The bases outside the archive that its frames stand on.
        unusable_bases: For each of those that is missing or has changed, what is wrong and the way
            out. The archive itself may be sound.

    Example:
        report = trajstore.verify("run.tar")
        print(report.ok, report.frames, report.notes)
    """

    frames: int = 0
    damage: list[Damage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    bases: list[str] = field(default_factory=list)
    unusable_bases: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no damage was found, and every base is as it was."""
        return not (self.damage or self.unusable_bases)


def verify(
    archive: str | os.PathLike[str],
    *,
    progress: bool = False,
    base: Base = None,
    storage_options: Mapping[str, Any] | None = None,
) -> VerifyReport:
    """Check every checksum of an archive, and decode every frame of its groups and state files.

    Args:
        archive: The archive's path or URL. Nothing is written to it.
        progress: Whether to show a progress bar.
        base: Where the archive's base is now, if it has been moved.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.

    Returns:
        A `VerifyReport`.

    Example:
        if not trajstore.verify("run.tar").ok:
            trajstore.recover("run.tar", "saved.tar")
    """
    location = with_settings(Location.of(archive, storage_options), base)
    open_files.drain(location)
    report, archive_id = _verify_file(location, progress)
    for file in of_archive(location, archive_id):
        _check_state_file(file, location, report, progress)
    if has_neighbours(location) and names.why_hidden(location):
        report.notes.append("its folder may not be listed, so no state file was checked")
    for folder in places.folders(location, archive_id) if archive_id else ():
        for rank in places.ranks_in(location, folder):
            _check_part(places.part(location, folder, rank), report, progress)
    return report


def _check_stretches(archive: StretchedArchive, report: VerifyReport, progress: bool) -> None:
    folder, groups = archive.stored.folder, map(archive.group, archive.group_names())
    _check_part(folder.file(archive.catalogue_name), report, False)
    places = {}
    with contextlib.suppress(DamageError):  # it is reported with the frames
        places = {
            i.location.name: i.location for group in groups for i in group.infos() if i.may_move
        }
    with progress_bar.counter(len(places), "stretches", progress) as advance:
        for name, place in places.items():
            _check_part(folder.file(name), report, False, (archive.stored.main.source, place.start))
            advance(1)


def _check_part(
    location: Location,
    report: VerifyReport,
    progress: bool,
    after: tuple[Source, int] | None = None,
) -> None:
    """Check the bytes of a file beside the archive. Its frames were decoded with the archive's.

    A stretch comes `after` so many bytes of the archive's own file.
    """
    own, inside = VerifyReport(), set[Damage]()
    try:
        file = files.open_source(location)
        source = MendingSource(Continued(*after, file) if after else file, warn=False)
        with contextlib.closing(source):
            inside = _check_bytes(source, own, progress, after[1] if after else 0)
    except MissingFileError:  # a live writer has pruned it
        return
    except TrajstoreError as error:
        own.damage.append(Damage(str(error).removeprefix(f"{location}: ")))
    if own.damage and not files.exists(location):  # likewise, while it was read
        return
    is_harmless = all(one.mendable for one in report.damage)
    for one in own.damage:
        is_mendable = one.mendable or (is_harmless and one in inside)
        report.damage.append(Damage(f"{location}: {one.message}", mendable=is_mendable))
    report.notes += [f"{location}: {note}" for note in own.notes]


def _check_state_file(
    file: StateFile, archive: Location, report: VerifyReport, progress: bool
) -> None:
    try:
        own, _ = _verify_file(file.location, progress, archive)
    except MissingFileError:  # a live writer has pruned it
        return
    except TrajstoreError as error:
        own = VerifyReport(damage=[Damage(str(error).removeprefix(f"{file.name}: "))])
    if not own.frames and all(one.mendable for one in own.damage):
        own.damage.append(Damage("expected one frame, found none"))
    report.damage += [
        Damage(f"state file {file.name}: {one.message}", None, None, one.tensors, one.mendable)
        for one in own.damage
    ]
    report.notes += [f"state file {file.name}: {note}" for note in own.notes]


def _verify_file(
    location: Location, progress: bool, belongs_to: Location | None = None
) -> tuple[VerifyReport, str]:
    """Verify one file, and return the report with the archive's id, or "" if that is unreadable."""
    report, archive_id = VerifyReport(), ""
    inside: set[Damage] = set()
    with noting(report.damage), contextlib.ExitStack() as stack:
        opened: ArchiveReader
        if opening.is_packed(location):
            source = MendingSource(files.open_source(location), warn=False)
            stack.callback(source.close)
            inside = _check_bytes(source, report, progress)
            parts = opening.parts_of(belongs_to or location, False)
            main = PackedArchive(source, opening.shared_by(location), warn=False, joiner=parts)
            stack.callback((opened := opening.with_stretches(main, location, parts, False)).close)
        else:
            report.notes.append("in keras_gtar's layout, only a .zip has checksums")
            stack.callback((opened := opening.open_for_reading(location)).close)
        archive_id = opened.id
        for group in opened.group_names():
            with noting(report.damage, group):
                _check_group(opened.group(group), report, progress)
        _check_records(opened, report)
        if isinstance(opened, StretchedArchive):
            _check_stretches(opened, report, progress)
        # Such as a tar header, padding, or an index page that has been replaced.
        harmless = inside and all(one.mendable or one in inside for one in report.damage)
        if harmless and not rebuild_index(source, lambda _: None)[1]:
            report.damage = [replace(one, mendable=True) for one in report.damage]
    report.damage = list(dict.fromkeys(report.damage))
    return report, archive_id


@contextlib.contextmanager
def noting(
    found: list[Damage], group: str | None = None, frame: str | None = None, what: str = ""
) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        found.append(Damage(what + reason(error), group, frame))


def reason(error: DamageError) -> str:
    return str(getattr(error, "reason", error))


def _check_bytes(
    source: MendingSource, report: VerifyReport, progress: bool, start: int = 0
) -> set[Damage]:
    """Check parity and checksums, and add what is found to the report.

    Return the damage that loses nothing, provided that all the archive's contents can be read.
    """
    inside = set()
    with progress_bar.of_bytes(source.size(), "parity", progress) as advance:
        source.mend_all(advance, start)
    log = commits.Log(source, commits.read_header(source))
    with progress_bar.of_bytes(source.size(), "checksums", progress) as advance:
        findings = list(audit.audit(log, advance, start))
        for finding in (*audit.mended_blocks(source, log.last), *findings):
            if finding.is_damage:
                report.damage.append(Damage(finding.message, mendable=finding.mendable))
                if finding.inside and not finding.mendable:
                    inside.add(report.damage[-1])
            else:
                report.notes.append(finding.message)
    return inside


def _check_group(group: GroupReader, report: VerifyReport, progress: bool) -> None:
    unusable: dict[tuple[BaseName, ...], str] = {}
    decoded = decodable.of_group(group)
    for position in progress_bar.track(range(len(group)), "frames", progress):
        report.frames += 1
        failures = next(decoded)
        with noting(report.damage, group.name):
            info = group.info(position)
            with (
                noting(report.damage, group.name, info.label),
                contextlib.suppress(DroppedError, MovedError),
            ):
                contents = group.open(info, explain=False)
                bases = tuple(contents.base_models())
                report.bases = list(dict.fromkeys((*report.bases, *map(str, bases))))
                for error in (one for one in failures.values() if isinstance(one, BaseModelError)):
                    unusable.setdefault(bases, str(error))
                if hit := damaged_tensors(failures):
                    why = next(iter(hit.values()))
                    report.damage.append(Damage(why, group.name, info.label, tuple(hit)))
                _ = contents.metadata
                for part in contents.models():
                    described = part.description.customs if part.description else ()
                    for custom in described + (part.training.customs if part.training else ()):
                        custom.pickle()
    report.unusable_bases = list(dict.fromkeys((*report.unusable_bases, *unusable.values())))
    for description in group.descriptions():
        for custom in description.customs:
            custom.pickle()
    group.tags()
    group.progress()
    group.log_blocks()


def damaged_tensors(failures: decodable.Failures) -> dict[str, str]:
    """Return the reason for each tensor whose own bytes cannot be decoded, by name."""
    return {name: reason(one) for name, one in failures.items() if isinstance(one, DamageError)}


def _check_records(archive: ArchiveReader, report: VerifyReport) -> None:
    for path in archive.record_paths(own=False):
        with noting(report.damage):
            archive.read_record(path)
