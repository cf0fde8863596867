"""A saved dataset's folder: a manifest, and an archive for each shard."""

import contextlib
import json
import os
import re
from collections import OrderedDict
from dataclasses import asdict, dataclass, field

from trajstore._base import limits, system
from trajstore._formats import opening
from trajstore._history import attachments
from trajstore._history.history import History
from trajstore._history.writer import Writer
from trajstore._storage import files, local
from trajstore._storage.location import Location
from trajstore.errors import DamageError, ExistingFileError, FormatError, MissingFileError

MANIFEST = "dataset.json"
_VERSION = 1
_SHARD = re.compile(r"shard_(0|-?[1-9][0-9]*)\.tar")
_MOST_OPEN = 64


@dataclass
class Manifest:
    id: str
    element_spec: str
    count: int | None = None  # None until all is written
    shards: list[int] = field(default_factory=list)
    version: int = _VERSION

    def write(self, folder: str) -> None:
        path, content = os.path.join(folder, MANIFEST), json.dumps(asdict(self))
        local.create(path, folder, [content.encode()], replace=True).close()


def read_manifest(folder: str | Location) -> Manifest | None:
    name = Location.of(folder).inside(MANIFEST)
    try:
        with contextlib.closing(files.open_source(name)) as source:
            stored = json.loads(source.read(0, limits.METADATA_BYTES))
        if stored["version"] != _VERSION:
            raise FormatError(f"{name}: it has version {stored['version']!r}. Upgrade trajstore.")
        count, shards = stored["count"], [int(number) for number in stored["shards"]]
        return Manifest(
            str(stored["id"]), str(stored["element_spec"]), count and int(count), shards
        )
    except MissingFileError:
        return None
    except FormatError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise DamageError(f"{name}: this is not the manifest of a saved dataset.") from None


def _shard_name(number: int) -> str:
    return f"shard_{number}.tar"


def _shard_path(folder: str, number: int) -> str:
    return os.path.join(folder, _shard_name(number))


def shard_numbers(folder: str) -> list[int]:
    return sorted(int(found[1]) for found in map(_SHARD.fullmatch, os.listdir(folder)) if found)


def refuse_other_files(folder: str) -> None:
    """Refuse a folder in which a file that is no shard of ours has a shard's name."""
    manifest = read_manifest(folder)
    for number in set(shard_numbers(folder)).difference(manifest.shards if manifest else ()):
        if not _is_a_shard(path := Location.of(_shard_path(folder, number))):
            raise ExistingFileError(
                f"{path}: it is no shard of a saved dataset, and saving would replace or delete "
                "it. Move it away, or choose another folder."
            )


def _is_a_shard(location: Location) -> bool:
    if opening.id_in_header(location) is None:
        return False
    with (
        contextlib.suppress(DamageError),
        contextlib.closing(opening.open_for_reading(location, warn=False)) as archive,
    ):
        is_empty = not archive.group_names()  # a kill came before its metadata
        return is_empty or "dataset" in attachments.metadata_of_archive(archive)
    return True


def move_into_place(finished: str, folder: str) -> None:
    """Move a finished dataset into `folder`. The manifest goes last, so a kill can be retried."""
    manifest = read_manifest(finished)
    assert manifest
    for number in shard_numbers(finished):
        system.replace(_shard_path(finished, number), _shard_path(folder, number))
    for number in set(shard_numbers(folder)) - set(manifest.shards):
        system.remove(_shard_path(folder, number))
    local.publish(os.path.join(finished, MANIFEST), os.path.join(folder, MANIFEST), replace=True)
    with contextlib.suppress(OSError):  # unless it has other files
        os.rmdir(finished)


class Shards:
    """The archives of a dataset's shards, of which only a limited number are open at once."""

    def __init__(self, location: Location, manifest: Manifest, *, write: bool) -> None:
        self._location, self.folder = location, location.address
        self.manifest, self._write = manifest, write
        self._open: OrderedDict[int, History] = OrderedDict()
        self.writers: dict[int, Writer] = {}

    def path(self, number: int) -> str:
        return _shard_path(self.folder, number)

    def __getitem__(self, number: int) -> History:
        if number not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self._close(next(iter(self._open)))
            self._add(number, self._location.inside(_shard_name(number)))
        self._open.move_to_end(number)
        return self._open[number]

    def _add(self, number: int, location: Location) -> None:
        if self._write:
            # Only keyframes: a dataset's elements have nothing to do with their neighbours.
            self.writers[number] = Writer(location, "a", None, interval=1)
            history = self._open[number] = self.writers[number].history
        else:
            history = self._open[number] = History.open(location, None)
        if self._write and not attachments.metadata_of_archive(history.archive):
            about = {"dataset": self.manifest.id, "element_spec": self.manifest.element_spec}
            attachments.update_metadata(self.writers[number], about)
        elif attachments.metadata_of_archive(history.archive).get("dataset") != self.manifest.id:
            self._close(number)
            raise DamageError(f"{history.name}: this shard is of another dataset.")

    def _close(self, number: int) -> None:
        with contextlib.closing(self._open.pop(number)):
            if self._write:
                self.writers.pop(number).close()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for number in self._open:
                stack.callback(self._close, number)
