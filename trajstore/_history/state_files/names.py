"""What the name of a state file says, and finding state files by their names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from trajstore._base.fields import GroupKey
from trajstore._base.types import checksum
from trajstore._formats.sharded import places
from trajstore._formats.stretches import places as stretch_places
from trajstore._storage import files as storage
from trajstore._storage import objects, segments
from trajstore._storage.location import Location
from trajstore._storage.segments import UNFINISHED

START = ".state-"
# A record in a state file: the id of its archive's last frame when the state was written.
FOLLOWS = "trajstore/follows.txt"
# The states of a group's first run are numbered from 0, those of its second from here, and so on.
NUMBERS_IN_A_RUN = 10**9
_NAME = re.compile(
    r"(.+)\.state-([0-9a-f]{6})-([0-9a-f]{8})-([0-9]+)-([0-9a-f]{16})"
    rf"({re.escape(UNFINISHED)})?",
    re.DOTALL,
)


@dataclass(frozen=True)
class StateFile:
    archive: Location  # that it is named after; the archive may have been renamed since
    group_mark: str
    archive_mark: str
    number: int
    frame_id: str
    is_finished: bool = True

    @property
    def location(self) -> Location:
        marks = f"{self.group_mark}-{self.archive_mark}-{self.number:09d}-{self.frame_id}"
        ending = "" if self.is_finished else UNFINISHED
        return self.archive.beside(self.archive.file_name + START + marks + ending)

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def run(self) -> int:
        """The number of this state's run, among the runs of its group."""
        return self.number // NUMBERS_IN_A_RUN

    def is_of(self, group: GroupKey) -> bool:
        return self.group_mark == group_mark(group)


def group_mark(group: GroupKey) -> str:
    return f"{checksum(ascii(group).encode()) >> 40:06x}"


def archive_mark(archive_id: str) -> str:
    return archive_id[:8]


def parse(location: Location) -> StateFile | None:
    """Parse a file's name; return None unless it is exactly one that we would give a state file."""
    if not (match := _NAME.fullmatch(location.file_name)):
        return None
    marks, is_finished = (match[2], match[3]), not match[6]
    file = StateFile(location.beside(match[1]), *marks, int(match[4]), match[5], is_finished)
    return file if file.location == location else None


def owner(typed: str) -> str:
    """Return the archive that a state file or a side folder is named after; else the same name."""
    typed = typed.removesuffix(segments.FOLDER).removesuffix(places.SUFFIX)
    typed = typed.removesuffix(stretch_places.SUFFIX)
    return match[1] if (match := _NAME.fullmatch(typed)) else typed


def named_after(location: Location) -> list[StateFile]:
    """List the state files with this archive's name, whatever their id, oldest first."""
    files = _among(storage.starting_with(location, START))
    return [file for file in files if file.archive == location]


def why_hidden(location: Location) -> str | None:
    """Say why an archive's state files cannot be found, or return None if they can."""
    if objects.at(location).can_list(START):
        return None
    return (
        "State files are found by listing the archive's folder, which this URL or these "
        "credentials do not allow. Use ones that do, or download the state files with the archive."
    )


def with_id(location: Location, archive_id: str, group: GroupKey = None) -> list[StateFile]:
    """List the state files with this id in the archive's folder, whatever their name.

    They are of all groups, and the oldest comes first. Listing a bucket's folder may take long, so
    that is done only if the `group` has no state under the archive's own name.
    """
    mark = archive_mark(archive_id)
    if location.is_url:
        files = [file for file in named_after(location) if file.archive_mark == mark]
        if any(file.is_finished and file.is_of(group) for file in files):
            return files
    files = [
        file for file in _among(storage.neighbours(location, START)) if file.archive_mark == mark
    ]
    return sorted(files, key=lambda file: (file.number, file.archive == location))


def _among(locations: Iterable[Location]) -> list[StateFile]:
    files = filter(None, map(parse, locations))
    return sorted(files, key=lambda file: file.number)
