"""Reading the classic containers, each as a list of named members."""

import os
from dataclasses import dataclass
from typing import Any, Protocol

from trajstore._base import system
from trajstore._formats import tar
from trajstore._storage.local import LocalFile, os_errors
from trajstore.errors import DamageError


@dataclass(frozen=True)
class Item:
    name: str
    size: int
    where: Any = None  # the container's own business


class Members(Protocol):
    items: list[Item]  # whole members only, in the order of writing where that is known
    was_closed: bool = True  # by its writer, where that matters

    def read(self, item: Item) -> bytes: ...

    def close(self) -> None: ...


def checked(name: str, item: Item, data: bytes) -> bytes:
    if len(data) != item.size:
        raise DamageError(
            f"{name}: {item.name!r} should have {item.size} bytes, found {len(data)}."
        )
    return data


class TarMembers(Members):
    def __init__(self, path: str, name: str) -> None:
        self._file = LocalFile(path, name)
        found = list(tar.members(self._file))
        self.items = [
            Item(one.name.removeprefix("./"), one.size, one.offset)
            for one in found
            if one.regular and not one.name.startswith(tar.SET_ASIDE)
        ]
        self.end = found[-1].end if found else 0
        rest = self._file.read(self.end, tar.BLOCK)
        if len(rest) == tar.BLOCK and any(rest) and tar.parse(rest, self.end) is None:
            raise DamageError(
                f"{name}: the tar header at byte {self.end} is damaged, which hides all that "
                "follows. 'tar xf' skips it; the directory that it makes opens as an archive."
            )

    def read(self, item: Item) -> bytes:
        return checked(self._file.name, item, self._file.read(item.where, item.size))

    def close(self) -> None:
        self._file.close()


class DirectoryMembers(Members):
    def __init__(self, path: str, name: str) -> None:
        self._path, self._name = path, name
        self.items = []
        with os_errors(name, "list it"):
            for folder, _, files in os.walk(path):
                for file in sorted(os.path.join(folder, one) for one in files):
                    member = os.path.relpath(file, path).replace(os.sep, "/")
                    # A link could lead out of the archive.
                    plain = os.path.isfile(file) and not os.path.islink(file)
                    if plain and member != system.FOLDER_LOCK:
                        self.items.append(Item(member, os.path.getsize(file)))

    def read(self, item: Item) -> bytes:
        path = os.path.join(self._path, item.name)
        with os_errors(self._name, f"read {item.name!r}"), open(path, "rb") as file:
            return checked(self._name, item, file.read())

    def close(self) -> None:
        pass
