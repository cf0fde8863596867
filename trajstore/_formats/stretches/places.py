"""Where the stretches and the catalogue are: in a folder beside the archive."""

import json
import os
import re
from dataclasses import dataclass

from trajstore._base.fields import GroupKey
from trajstore._storage import files, objects, segments
from trajstore._storage.connections import has_neighbours
from trajstore._storage.location import Location
from trajstore._storage.protocol import Objects

SUFFIX = ".stretches"
CATALOGUE = "catalogue-"
_INNER = "frames of"
_CURRENT = "/current"
_FILE = re.compile(rf"/((?:{CATALOGUE})?[0-9a-f]{{16}})\.tar(\.segments/.*)?")


def new_name() -> str:
    return os.urandom(8).hex()


def is_name(text: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{16}", text or ""))


def inner_group(name: str | None, key: GroupKey) -> str:
    """Name the group that holds some frames within their file, so that it says whose they are."""
    return json.dumps([_INNER, new_name(), name, key])


def owner_of(inner: str | None) -> tuple[str | None, GroupKey] | None:
    """Return the name and the key that `inner_group` was given, or None for any other group."""
    if not (inner or "").startswith(f'["{_INNER}", '):
        return None
    _, _, name, key = json.loads(inner or "")
    return name, key


def may_have_any(archive: Location) -> bool:
    return has_neighbours(archive) if archive.is_url else os.path.isdir(archive.address + SUFFIX)


@dataclass(frozen=True)
class Folder:
    archive: Location
    archive_id: str

    @property
    def location(self) -> Location:
        suffix = f"{SUFFIX}/{self.archive_id[:16]}"
        # It stays where it is when an unfinished archive in a bucket gets its name.
        return (
            segments.finished_name(self.archive)
            .with_suffix(suffix)
            .called(self.archive.name + suffix)
        )

    @property
    def _objects(self) -> Objects:
        return objects.at(self.location, like=self.archive)

    def file(self, name: str) -> Location:
        return self.location.with_suffix(f"/{name}.tar").called(f"{self.location}/{name}.tar")

    def catalogue(self) -> str | None:
        """Return the name of the catalogue that is in force, or None if nothing says which."""
        name = (self._objects.get(_CURRENT) or b"").decode(errors="replace")
        return name if name.startswith(CATALOGUE) and _FILE.fullmatch(f"/{name}.tar") else None

    def switch_to(self, catalogue: str) -> None:
        self._objects.put(_CURRENT, catalogue.encode())

    def can_be_listed(self) -> bool:
        return self._objects.can_list("/")

    def sizes(self) -> dict[str, int]:
        """Return the bytes of each stretch and catalogue by its name, and of the rest under ""."""
        found: dict[str, int] = {}
        for suffix, size in self._objects.sizes("/").items():
            name = match[1] if (match := _FILE.fullmatch(suffix)) else ""
            found[name] = found.get(name, 0) + size
        return found

    def remove(self, name: str) -> None:
        """Remove a file, and its segments even if a kill has left them without it."""
        files.remove(self.file(name))
        self._objects.remove_folder(f"/{name}.tar.segments")

    def of_other_archives(self) -> list[str]:
        """List the folders that are left of archives which were deleted or renamed without them."""
        found = objects.at(self.archive).sizes(f"{SUFFIX}/")
        folders = {"/".join(one.split("/")[:2]) for one in found}
        return sorted(
            self.archive.name + one for one in folders - {f"{SUFFIX}/{self.archive_id[:16]}"}
        )

    def remove_all(self) -> None:
        if may_have_any(self.archive):
            self._objects.remove_folder("")
