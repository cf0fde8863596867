"""Writing state files, and deleting those that a newer one of the same run has replaced."""

import contextlib
from dataclasses import replace

from trajstore._base import limits
from trajstore._base.types import FrameInfo, NewFrame
from trajstore._formats import opening
from trajstore._formats.protocol import ArchiveReader, ArchiveWriter, GroupReader
from trajstore._formats.sharded import places
from trajstore._formats.stretches.stretch_writer import SPARED
from trajstore._history.state_files import names
from trajstore._history.state_files.names import StateFile
from trajstore._history.state_files.owners import Owners
from trajstore._history.stored import StoredFrame
from trajstore._storage import files as storage
from trajstore._storage import local
from trajstore._storage.location import Location
from trajstore._storage.metering import Meter, Metered
from trajstore._storage.protocol import Appendable
from trajstore.errors import DamageError, StorageError


def as_new(frame: StoredFrame) -> NewFrame:
    """Return all that a frame holds, of every role, to be written afresh."""
    snapshot = frame.snapshot_to_copy()
    for part in snapshot.models:
        for one in (part.description, part.training):
            for custom in one.customs if one else ():
                custom.pickle()  # if it is damaged, fail before anything is written
    return NewFrame(frame.info, snapshot, frame.metadata, limits.KEYFRAME_INTERVAL)


def write_file(
    file: StateFile,
    frame: NewFrame,
    *,
    follows: str = "",
    parity: bool = True,
    segmented: bool = False,
    meter: Meter | None = None,
) -> None:
    """Write a state file that appears whole, or leaves nothing behind."""
    unfinished = replace(file, is_finished=False).location
    segmented = segmented or file.location.is_url

    def make(own: Appendable, location: Location) -> ArchiveWriter:
        return opening.packed_writer(Metered(own, meter, SPARED) if meter else own, location)

    try:
        archive = opening.open_for_writing(
            unfinished, "x", segmented=segmented, belongs_to=file.archive, make=make
        )
        try:
            if parity:
                archive.use_parity()
            if follows:
                archive.write_record(names.FOLLOWS, follows.encode())
            alone = replace(frame, tolerance=None, base=None, base_model=None, is_the_last=True)
            archive.group(None).write_frame(alone, None)
            archive.flush(final=True)
        finally:
            archive.unlock()
            archive.reader.close()
        if segmented:
            storage.publish(unfinished, file.location, replace=True)
        else:
            local.publish(unfinished.address, file.location.address, replace=True)
    except BaseException:
        with contextlib.suppress(StorageError):
            storage.remove(file.location)
            storage.remove(unfinished)
        raise


class StateWriter:
    """Keeps the latest states of the run that a writer records. Other runs' states stay."""

    def __init__(self, location: Location, archive: ArchiveReader, group: GroupReader) -> None:
        self._location, self._archive, self._group = location, archive, group
        self._origin: FrameInfo | None = None
        self._next_number: int | None = None  # until the first state is written
        self._replaceable: list[StateFile] = []  # oldest first

    def go_on_from(self, origin: FrameInfo | None) -> None:
        """Say which frame's run the next states belong to. With None, they start a new run."""
        self._origin, self._next_number = origin, None

    def write(self, frame: NewFrame, parity: bool, meter: Meter | None = None) -> None:
        number = self._take_stock() if self._next_number is None else self._next_number
        marks = names.group_mark(self._group.key), names.archive_mark(self._archive.id)
        file, self._next_number = (
            StateFile(self._location, *marks, number, frame.info.id),
            number + 1,
        )
        write_file(
            file,
            frame,
            follows=self._last_frame_id(),
            parity=parity,
            segmented=self._archive.features.segmented,
            meter=meter,
        )
        self._replaceable.append(file)

    def clear_leftovers(self) -> None:
        """Delete what a kill has left half written, which the first state would otherwise do."""
        if self._next_number is None:
            ours = Owners(self._location, self._archive.id, self._list()).ours()
            self._remove_leftovers([file for file in ours if not file.is_finished])

    def _last_frame_id(self) -> str:
        with contextlib.suppress(DamageError):
            return self._group.info(len(self._group) - 1).id if len(self._group) else ""
        return ""

    def prune(self, keep: int) -> bool:
        """Delete all but the run's newest `keep` states, and return whether any went."""
        if self._next_number is None:
            self._next_number = self._take_stock()
        surplus = max(len(self._replaceable) - keep, 0)
        for _ in range(surplus):
            self._remove(self._replaceable[0])
            del self._replaceable[0]
        return surplus > 0

    def remove_all(self) -> None:
        """Delete the states of all the group's runs, as the group is about to start anew."""
        for file in Owners(self._location, self._archive.id, self._list()).ours():
            self._remove(file)

    def _remove(self, file: StateFile) -> None:
        storage.remove(file.location)
        parts = places.of_state(self._archive.id, self._group.key, file.frame_id)
        places.remove(self._location, parts)

    def _list(self) -> list[StateFile]:
        if len(self._group):
            files = names.with_id(self._location, self._archive.id, self._group.key)
        else:  # a new group, which spares a bucket the listing of its whole folder
            mark = names.archive_mark(self._archive.id)
            files = [
                file for file in names.named_after(self._location) if file.archive_mark == mark
            ]
        return [file for file in files if file.is_of(self._group.key)]

    def _take_stock(self) -> int:
        """Find the run's earlier states, clean up after kills, and return the next number."""
        files = self._list()
        ours = Owners(self._location, self._archive.id, files).ours()
        self._remove_leftovers([file for file in ours if not file.is_finished])
        ours = [self._with_our_name(file) for file in ours if file.is_finished]
        files = [file for file in files if file.is_finished]
        run = self._choose_run(files)
        self._replaceable = [file for file in ours if file.run == run]
        self._remove_forerunners(ours)
        numbers = (file.number + 1 for file in files if file.run == run)
        return max(numbers, default=run * names.NUMBERS_IN_A_RUN)

    def _choose_run(self, files: list[StateFile]) -> int:
        if files and (origin := self._origin):
            with contextlib.suppress(DamageError):  # if it cannot be told, nothing is deleted
                infos = self._group.infos()
                of_its_fit = {info.id for info in infos if info.fields.fit == origin.fields.fit}
                if runs := [file.run for file in files if file.frame_id in of_its_fit]:
                    return max(runs)
        return max((file.run + 1 for file in files), default=0)

    def _with_our_name(self, file: StateFile) -> StateFile:
        """Rename a state file after its renamed archive, unless that takes more than one step."""
        if file.archive == self._location or storage.is_segmented(file.location):
            return file
        renamed = replace(file, archive=self._location)
        local.publish(file.location.address, renamed.location.address, replace=False)
        return renamed

    def _remove_leftovers(self, unfinished: list[StateFile]) -> None:
        start = f"{names.START}{names.group_mark(self._group.key)}-"
        for file in unfinished:
            storage.remove(file.location)
        if not self._location.is_url:
            local.discard(
                f"{self._location.address}{start}unfinished"
            )  # its name in format 2's release
        if self._archive.features.segmented:

            def is_stray(location: Location) -> bool:
                return bool(names.parse(location)) and not storage.exists(location)

            start += names.archive_mark(self._archive.id)
            storage.remove_stray_segments(self._location, start, is_stray)

    def _remove_forerunners(self, ours: list[StateFile]) -> None:
        """Delete the states of an archive that a copy of it, such as `recover`'s, has replaced.

        Only those go that the copy has too, and only if that archive is no longer in the folder.
        """
        frames, mark = {file.frame_id for file in ours}, names.archive_mark(self._archive.id)
        for file in names.named_after(self._location) if ours else ():
            is_doubled = file.archive_mark != mark and file.frame_id in frames
            if is_doubled and Owners(self._location, file.archive_mark, [file]).is_abandoned():
                storage.remove(file.location)
