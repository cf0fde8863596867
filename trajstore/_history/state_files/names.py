"""What the name of a state file says, and finding state files by their names."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from trajstore._base.types import checksum
from trajstore._formats.sharded import places
from trajstore._storage import locations, segments, urls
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
    archive_path: str  # that it is named after; the archive may have been renamed since
    group_mark: str
    archive_mark: str
    number: int
    frame_id: str
    is_finished: bool = True

    @property
    def path(self) -> str:
        marks = f"{self.group_mark}-{self.archive_mark}-{self.number:09d}-{self.frame_id}"
        ending = "" if self.is_finished else UNFINISHED
        return urls.with_suffix(self.archive_path, START + marks + ending)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def run(self) -> int:
        """The number of its run, among those of its group."""
        return self.number // NUMBERS_IN_A_RUN

    def is_of(self, group: str | None) -> bool:
        return self.group_mark == group_mark(group)


def group_mark(group: str | None) -> str:
    return f"{checksum(ascii(group).encode()) >> 40:06x}"


def archive_mark(archive_id: str) -> str:
    return archive_id[:8]


def parse(path: str) -> StateFile | None:
    """Return None unless the path has exactly the name that we would give a state file."""
    if not (match := _NAME.fullmatch(path)):
        return None
    archive_path = urls.with_suffix(path, "", instead_of=path[match.end(1) :])
    file = StateFile(archive_path, match[2], match[3], int(match[4]), match[5], not match[6])
    return file if file.path == path else None


def owner(path: str) -> str:
    """Return the archive that a state file or a side folder is named after; else the path."""
    path = path.removesuffix(segments.FOLDER).removesuffix(places.SUFFIX)
    return file.archive_path if (file := parse(path)) else path


def named_after(path: str) -> list[StateFile]:
    """List the state files with this archive's name, whatever their id, oldest first."""
    files = _among(locations.starting_with(path, START))
    return [file for file in files if file.archive_path == path]


def with_id(path: str, archive_id: str, group: str | None = None) -> list[StateFile]:
    """List the state files with this id in the archive's folder, whatever their name.

    They are of all groups, and the oldest comes first. Listing a bucket's folder may take long, so
    that is done only if the `group` has no state under the archive's own name.
    """
    mark = archive_mark(archive_id)
    if isinstance(path, urls.Url):
        files = [file for file in named_after(path) if file.archive_mark == mark]
        if any(file.is_finished and file.is_of(group) for file in files):
            return files
    files = [file for file in _among(locations.neighbours(path)) if file.archive_mark == mark]
    return sorted(files, key=lambda file: (file.number, file.archive_path == path))


def _among(paths: Iterable[str]) -> list[StateFile]:
    files = filter(None, (parse(path) for path in paths if START in path))
    return sorted(files, key=lambda file: file.number)
