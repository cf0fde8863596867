"""Where the ranks' parts are: in folders below one that is beside the archive."""

import contextlib
import os
import re

from trajstore._base.fields import GroupKey
from trajstore._base.types import checksum
from trajstore._storage import files, objects
from trajstore._storage.connections import has_neighbours
from trajstore._storage.location import Location

SUFFIX = ".ranks"
FOLDER = re.compile(r"[0-9a-f]+/(group|state)-[0-9a-f-]+")
_OF_A_STRETCH = re.compile(r"/group-[0-9a-f]{16}-([0-9a-f]{16})(/|$)")
_OF_A_STATE_FILE = re.compile(r"\.state-[0-9a-f]{6}-[0-9a-f]{8}-[0-9]+-[0-9a-f]+$")


def of_archive(archive_id: str) -> str:
    return archive_id[:16]


def of_group(archive_id: str, group: GroupKey, stretch: str | None = None) -> str:
    return f"{of_archive(archive_id)}/group-{_mark(group)}" + (f"-{stretch}" if stretch else "")


def stretch_of(path: str) -> str | None:
    """Return the stretch that a folder of parts, or a file in it, goes with; else None."""
    return match[1] if (match := _OF_A_STRETCH.search(path)) else None


def sizes_by_stretch(archive: Location, archive_id: str) -> dict[str, int]:
    found: dict[str, int] = {}
    if may_have_parts(archive):
        for path, size in objects.at(home(archive)).sizes(f"/{of_archive(archive_id)}/").items():
            if name := stretch_of(path):
                found[name] = found.get(name, 0) + size
    return found


def of_state(archive_id: str, group: GroupKey, frame_id: str) -> str:
    return f"{of_archive(archive_id)}/state-{_mark(group)}-{frame_id}"


def _mark(group: GroupKey) -> str:
    return f"{checksum(ascii(group).encode()):016x}"


def home(archive: Location) -> Location:
    """Return the folder of all parts, given an archive or one of its state files."""
    own = _OF_A_STATE_FILE.search(archive.address)
    folder = archive.with_suffix(SUFFIX, instead_of=own[0] if own else "")
    return folder.called(_OF_A_STATE_FILE.sub("", archive.name) + SUFFIX)


def part(archive: Location, folder: str, rank: int) -> Location:
    parts, suffix = home(archive), f"/{folder}/{rank}.tar"
    return parts.with_suffix(suffix).called(parts.name + suffix)


def may_have_parts(archive: Location) -> bool:
    return has_neighbours(archive) if archive.is_url else os.path.isdir(home(archive).address)


def folders(archive: Location, archive_id: str) -> list[str]:
    if not may_have_parts(archive):
        return []
    found = objects.at(home(archive)).starting_with(f"/{of_archive(archive_id)}/", folders=True)
    return [one[1:] for one in found]


def ranks_in(archive: Location, folder: str) -> list[int]:
    names = objects.at(home(archive)).starting_with(f"/{folder}/")
    return sorted(int(found[1]) for one in names if (found := re.search(r"/(\d+)\.tar$", one)))


def size(archive: Location, archive_id: str) -> int:
    """Return the bytes that an archive's parts take, not counting those of its state files."""
    own = (one for one in folders(archive, archive_id) if "/group-" in one)
    return sum(size_of(archive, one) for one in own)


def size_of(archive: Location, folder: str) -> int:
    return objects.at(home(archive)).size_of_folder(f"/{folder}")


def remove_part(archive: Location, folder: str, rank: int) -> None:
    with contextlib.suppress(OSError):
        files.remove(part(archive, folder, rank))


def remove(archive: Location, folder: str) -> None:
    if may_have_parts(archive):
        objects.at(home(archive)).remove_folder(f"/{folder}")
