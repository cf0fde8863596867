"""Where the ranks' parts are: in folders below one that is beside the archive."""

import contextlib
import os
import re

from trajstore._base.types import checksum
from trajstore._storage import locations, objects, urls

SUFFIX = ".ranks"
FOLDER = re.compile(r"[0-9a-f]+/(group|state)-[0-9a-f-]+")
_OF_A_STATE_FILE = re.compile(r"\.state-[0-9a-f]{6}-[0-9a-f]{8}-[0-9]+-[0-9a-f]+$")


def of_archive(archive_id: str) -> str:
    return archive_id[:16]


def of_group(archive_id: str, group: str | None) -> str:
    return f"{of_archive(archive_id)}/group-{_mark(group)}"


def of_state(archive_id: str, group: str | None, frame_id: str) -> str:
    return f"{of_archive(archive_id)}/state-{_mark(group)}-{frame_id}"


def _mark(group: str | None) -> str:
    return f"{checksum(ascii(group).encode()):016x}"


def home(path: str) -> str:
    """`path` is of an archive, or of one of its state files."""
    own = _OF_A_STATE_FILE.search(path)
    return urls.with_suffix(path, SUFFIX, instead_of=own[0] if own else "")


def part(path: str, folder: str, rank: int) -> str:
    return urls.with_suffix(home(path), f"/{folder}/{rank}.tar")


def may_have_parts(path: str) -> bool:
    return objects.has_neighbours(path) if isinstance(path, urls.Url) else os.path.isdir(home(path))


def folders(path: str, archive_id: str) -> list[str]:
    if not may_have_parts(path):
        return []
    found = objects.at(home(path), path).starting_with(f"/{of_archive(archive_id)}/", folders=True)
    return [one[1:] for one in found]


def ranks_in(path: str, folder: str) -> list[int]:
    names = objects.at(home(path), path).starting_with(f"/{folder}/")
    return sorted(int(found[1]) for one in names if (found := re.search(r"/(\d+)\.tar$", one)))


def size(path: str, archive_id: str) -> int:
    """Of all but those of the state files."""
    own = (one for one in folders(path, archive_id) if "/group-" in one)
    return sum(size_of(path, one) for one in own)


def size_of(path: str, folder: str) -> int:
    return objects.at(home(path), path).size_of_folder(f"/{folder}")


def remove_part(path: str, folder: str, rank: int) -> None:
    with contextlib.suppress(OSError):
        locations.remove(part(path, folder, rank))


def remove(path: str, folder: str) -> None:
    if may_have_parts(path):
        objects.at(home(path), path).remove_folder(f"/{folder}")
