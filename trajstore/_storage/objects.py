"""Objects that are written whole and never changed, in a bucket or in a folder.

Each is known by what its name adds to one path.
"""

import contextlib
import errno
import glob
import os
import shutil
from typing import Protocol

from trajstore._storage import local
from trajstore._storage.connections import HTTP, Connection
from trajstore._storage.location import Location
from trajstore.errors import ExistingFileError, MissingFileError, StorageError

# An object's first bytes tell who wrote it.
_TELLING_BYTES = 4096
_FILE_URL = "file://"


class Objects(Protocol):
    is_parallel: bool

    def get(self, suffix: str, start: int = 0, stop: int = _TELLING_BYTES) -> bytes | None:
        """Return a range of an object's bytes, or None if there is no such object."""

    def put(self, suffix: str, data: bytes) -> None: ...

    def create(self, suffix: str, data: bytes) -> bool:
        """Create an object, and return False if another writer has taken its name.

        An existing object that starts like `data` counts as our own.
        """

    def starting_with(self, start: str, *, folders: bool = False) -> list[str]:
        """List the suffixes that begin with `start`, of objects or else of `folders`.

        Objects in folders further down are left out.
        """

    def neighbours(self) -> list[str]:
        """List the names of all objects in the folder that the path itself is in."""

    def sizes(self, suffix: str) -> dict[str, int]:
        """Return the size of an object, or of each at any depth of a folder, by its suffix."""

    def size_of_folder(self, suffix: str) -> int:
        return sum(self.sizes(suffix).values())

    def remove(self, suffix: str) -> None: ...

    def remove_folder(self, suffix: str) -> None: ...


def at(location: Location, like: Location | None = None) -> Objects:
    """Return the objects at a location. In a folder, new ones get the permissions of `like`."""
    if location.is_url and not location.address.startswith(_FILE_URL):
        return _InBucket(location)
    # Also for a file's URL, since fsspec would not write a file whole or not at all.
    model = like.address.removeprefix(_FILE_URL) if like else None
    return _InFolder(location.address.removeprefix(_FILE_URL), location.name, model)


def has_neighbours(location: Location) -> bool:
    """Return whether a URL's folder can be listed, as a web server's or a zip file's cannot."""
    return not HTTP.match(location.address) and "::" not in location.address.partition("://")[2]


class _InFolder(Objects):
    is_parallel = False

    def __init__(self, path: str, name: str, like: str | None) -> None:
        self._path, self._name, self._like = path, name, like

    def get(self, suffix: str, start: int = 0, stop: int = _TELLING_BYTES) -> bytes | None:
        with contextlib.suppress(MissingFileError):
            file = local.LocalFile(self._path + suffix, self._name)
            with contextlib.closing(file):
                return file.read(start, stop - start)
        return None

    def put(self, suffix: str, data: bytes) -> None:
        local.create(self._path + suffix, self._name, [data], replace=True, like=self._like).close()

    def create(self, suffix: str, data: bytes) -> bool:
        try:
            path = self._path + suffix
            local.create(path, self._name, [data], replace=False, like=self._like).close()
        except ExistingFileError:
            return self.get(suffix) == data[:_TELLING_BYTES]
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
        local.discard(self._path + suffix)

    def remove_folder(self, suffix: str) -> None:
        shutil.rmtree(folder := self._path + suffix, ignore_errors=True)
        with contextlib.suppress(OSError):  # unless more is in it
            os.rmdir(os.path.dirname(folder))


class _InBucket(Connection, Objects):
    def __init__(self, location: Location) -> None:
        super().__init__(location, skips_cache=True)
        self._is_conditional = True

    def _get(self, suffix: str, start: int = 0, stop: int = _TELLING_BYTES) -> bytes | None:
        try:
            return bytes(self._system.cat_file(self._key + suffix, start=start, end=stop))
        except FileNotFoundError:
            return None

    def get(self, suffix: str, start: int = 0, stop: int = _TELLING_BYTES) -> bytes | None:
        return self._patiently("read it", lambda: self._get(suffix, start, stop))

    def _put(self, suffix: str, data: bytes, **options: str) -> None:
        if not getattr(self._system, "async_impl", False):  # which may have real folders
            self._system.makedirs(self._system._parent(self._key + suffix), exist_ok=True)
        try:
            self._system.pipe_file(self._key + suffix, data, **options)
        except FileNotFoundError:
            raise ValueError("there is no such bucket") from None

    def put(self, suffix: str, data: bytes) -> None:
        self._patiently("write to it", lambda: self._put(suffix, data))

    def create(self, suffix: str, data: bytes) -> bool:
        def attempt() -> bool:
            # Looking first serves a store that ignores the condition, and a reply that was lost.
            if (there := self._get(suffix)) is None:
                try:
                    self._put(suffix, data, **{"mode": "create"} if self._is_conditional else {})
                    return True
                except Exception as error:  # each store has its own way to say that it is taken
                    if self._is_conditional and getattr(error, "errno", None) == errno.ENOSYS:
                        self._is_conditional = False
                        return attempt()
                    if (there := self._get(suffix)) is None:
                        raise
            return there == data[:_TELLING_BYTES]

        return self._patiently("write to it", attempt)

    def _names(self, start: str) -> list[str]:
        system, (folder, _, prefix) = self._system, start.rpartition("/")
        system.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            if prefix and {"s3", "gs"} & {*system.protocol}:  # the rest of the bucket may be large
                return list(system.find(folder, prefix=prefix))
            found = system.ls(folder, detail=True)
            return [one["name"].rstrip("/") + "/" * (one["type"] != "file") for one in found]
        return []

    def _list(self, start: str) -> list[str]:
        """Return the keys that begin with `start`, and maybe others in the same folder."""
        if not has_neighbours(self._location):
            return []
        try:
            return self._patiently("list it", lambda: self._names(start))
        except StorageError as error:
            if error.errno == errno.EACCES:  # one may be allowed to read just that object
                return []
            raise

    def neighbours(self) -> list[str]:
        folder = self._key.rpartition("/")[0]
        return [key.rpartition("/")[2] for key in self._list(f"{folder}/") if key[-1] != "/"]

    def starting_with(self, start: str, *, folders: bool = False) -> list[str]:
        names = self._list(whole := self._key + start)
        steps = (one[len(whole) :].partition("/") for one in names if one.startswith(whole))
        return sorted({start + step for step, slash, _ in steps if bool(slash) == folders})

    def sizes(self, suffix: str) -> dict[str, int]:
        self._system.invalidate_cache()
        found = self._patiently(
            "list it", lambda: self._system.find(self._key + suffix, detail=True)
        )
        return {key[len(self._key) :]: one["size"] for key, one in found.items()}

    def remove(self, suffix: str) -> None:
        with contextlib.suppress(MissingFileError):
            self._patiently("delete from it", lambda: self._system.rm_file(self._key + suffix))

    def remove_folder(self, suffix: str) -> None:
        def remove() -> None:
            self._system.invalidate_cache()
            if names := self._system.find(self._key + suffix):
                self._system.rm(names)

        with contextlib.suppress(MissingFileError):
            self._patiently("delete from it", remove)
