"""Objects that are written whole and never changed, in a bucket or in a folder.

Each is known by what its name adds to one path.
"""

import contextlib
import errno
import glob
import os
import shutil

from trajstore._storage import fences, local
from trajstore._storage.buckets import InBucket
from trajstore._storage.location import Location
from trajstore._storage.protocol import TELLING_BYTES, Objects
from trajstore.errors import ExistingFileError, MissingFileError, StorageError

_FILE_URL = "file://"


def at(location: Location, like: Location | None = None) -> Objects:
    """Return the objects at a location, which may belong to the archive `like`.

    In a folder, new ones get that archive's permissions.
    """
    if location.is_url and not location.address.startswith(_FILE_URL):
        return InBucket(location, like)
    # Also for a file's URL, since fsspec would not write a file whole or not at all.
    model = like.address.removeprefix(_FILE_URL) if like else None
    return _InFolder(location, model)


class _InFolder(Objects):
    is_parallel = False

    def __init__(self, location: Location, like: str | None) -> None:
        self._location, self._name, self._like = location, location.name, like
        self._path = location.address.removeprefix(_FILE_URL)

    def get(self, suffix: str, start: int = 0, stop: int = TELLING_BYTES) -> bytes | None:
        with contextlib.suppress(MissingFileError):
            file = local.LocalFile(self._path + suffix, self._name)
            with contextlib.closing(file):
                return file.read(start, stop - start)
        return None

    def put(self, suffix: str, data: bytes) -> None:
        fences.check(self._location, suffix)
        local.create(self._path + suffix, self._name, [data], replace=True, like=self._like).close()

    def create(self, suffix: str, data: bytes) -> bool:
        fences.check(self._location, suffix)
        try:
            path = self._path + suffix
            local.create(path, self._name, [data], replace=False, like=self._like).close()
        except ExistingFileError:
            return self.get(suffix) == data[:TELLING_BYTES]
        return True

    def starting_with(self, start: str, *, folders: bool = False) -> list[str]:
        paths = glob.glob(f"{glob.escape(self._path + start)}*")
        found = (one[len(self._path) :] for one in paths if os.path.isdir(one) == folders)
        return sorted(one.replace(os.sep, "/") for one in found)

    def neighbours(self) -> list[str]:
        try:
            with local.os_errors(self._name, "list its folder"):
                entries = list(os.scandir(os.path.dirname(self._path)))
        except StorageError as error:
            if error.errno in (errno.ENOENT, errno.EACCES):  # one may read just that file
                return []
            raise
        return [entry.name for entry in entries if entry.is_file()]

    def sizes(self, suffix: str) -> dict[str, int]:
        top, found = self._path + suffix, {}
        paths = [os.path.join(at, one) for at, _, names in os.walk(top) for one in names]
        for path in [top] if os.path.isfile(top) else paths:
            with contextlib.suppress(FileNotFoundError):  # a live writer has just deleted it
                found[path[len(self._path) :].replace(os.sep, "/")] = os.path.getsize(path)
        return found

    def remove(self, suffix: str) -> None:
        fences.check(self._location, suffix)
        local.discard(self._path + suffix)

    def remove_folder(self, suffix: str) -> None:
        fences.check(self._location, suffix)
        shutil.rmtree(folder := self._path + suffix, ignore_errors=True)
        with contextlib.suppress(OSError):  # unless more is in it
            os.rmdir(os.path.dirname(folder))
