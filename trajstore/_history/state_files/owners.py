"""Telling whose a state file is, where archives have been renamed, copied or replaced.

A state file has its archive's id in its name, so any archive with that id may read it. But a copy
has the same id, so more is needed before a file may be deleted.
"""

import contextlib
import os
from collections.abc import Iterable

from trajstore._base.cached import cached
from trajstore._formats import opening
from trajstore._history.state_files import names
from trajstore._history.state_files.names import StateFile
from trajstore._storage import files as storage
from trajstore._storage.location import Location
from trajstore.errors import TrajstoreError


class Owners:
    """Decides which of the state files with one id belong to the archive at `location`."""

    def __init__(self, location: Location, archive_id: str, files: Iterable[StateFile]) -> None:
        self._location, self._mark = location, names.archive_mark(archive_id)
        self._files = list(files)

    def ours(self) -> list[StateFile]:
        """List the files that no other archive needs, and that are this one's to delete.

        They have its name or, in a group that has none with its name, the name that it had before.
        """
        by_group: dict[str, list[StateFile]] = {}
        for file in self._files:
            by_group.setdefault(file.group_mark, []).append(file)
        return [file for files in by_group.values() for file in self._ours_among(files)]

    def _ours_among(self, files: list[StateFile]) -> list[StateFile]:
        used_names = {file.archive for file in files if file.is_finished}
        our_names = {self._location}
        if self._location not in used_names:
            vacated = {name for name in used_names if not self._may_be_a_copy(name)}
            # Of several, all but one are copies that somebody has put aside.
            our_names |= vacated if len(vacated) == 1 else set()
        if not (named := [file for file in files if file.archive in our_names]):
            return []
        needed = {
            file
            for copy in self._copies
            for file in self._needed_by(copy, files[0].group_mark, files)
        }
        return [file for file in named if file not in needed]

    def _may_be_a_copy(self, location: Location) -> bool:
        """Return whether a file exists there that has this archive's id, or an unreadable one."""
        if not storage.exists(location):
            return False
        return (opening.id_in_header(location) or self._mark).startswith(self._mark)

    @cached
    def _copies(self) -> list[Location]:
        """The other archives in the folder that have this id."""
        # In a bucket each look costs a request, and a copy there comes with its own state files.
        is_url = self._location.is_url
        named = {file.archive for file in self._files}
        candidates = named if is_url else storage.neighbours(self._location)
        return [
            location
            for location in candidates
            if location != self._location and not names.parse(location)
            if (opening.id_in_header(location) or "").startswith(self._mark)
            if is_url or not _is_same_file(location, self._location)
        ]

    def _needed_by(
        self, copy: Location, group_mark: str, files: list[StateFile]
    ) -> list[StateFile]:
        """List the files that a copy would resume from: for each run, the newest that it can."""
        try:
            with contextlib.closing(opening.open_for_reading(copy, warn=False)) as archive:
                groups = map(archive.group, archive.group_names())
                own = (group for group in groups if names.group_mark(group.key) == group_mark)
                frames = {info.id for group in own for info in group.infos()}
        except TrajstoreError:  # `recover` may need any of them
            return files
        usable = [file for file in files if file.is_finished and file.frame_id in frames]
        usable.sort(key=lambda file: (file.number, file.archive == copy))
        return list({file.run: file for file in usable}.values())

    def is_abandoned(self) -> bool:
        """Return whether no other archive in the folder has this id."""
        return not self._copies


def of_archive(location: Location, archive_id: str) -> list[StateFile]:
    """List the state files of all groups, oldest first, without those of the archive's copies.

    If the id is empty, since it cannot be read, they are the ones with the archive's name.
    """
    if not archive_id:
        return [file for file in names.named_after(location) if file.is_finished]
    files = [file for file in names.with_id(location, archive_id) if file.is_finished]
    have_own = {file.group_mark for file in files if file.archive == location}
    return [f for f in files if f.archive == location or f.group_mark not in have_own]


def _is_same_file(a: Location, b: Location) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(a.address, b.address)
    return False
