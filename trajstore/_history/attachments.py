"""The metadata of an archive and of its groups, and named bytes. All are plain records."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from trajstore import _secrets
from trajstore._base import limits, secret_files, text
from trajstore._base.types import checksum
from trajstore._formats.protocol import ArchiveReader
from trajstore._history import checks
from trajstore._history.history import History
from trajstore._history.writer import Writer
from trajstore.errors import DamageError, NotFoundError, UsageError, UsageTypeError

_METADATA = "trajstore/metadata.json"
# Where format 2's loggers kept the archive's own metadata, as they copied theirs into the above.
_SHARED = "trajstore/metadata/shared.json"
_FOLDER = "trajstore/attachments/_"  # the underscore keeps "" and ".." from being a path's step
# In a frame's metadata: the settings that have changed at a resume, with their new values.
CHANGED = "changed_on_resume"
_WITH_HYPERPARAMETERS = ("trajstore/metadata", "trajstore/fits/setup-")


def _path_for(group: str | None) -> str:
    name = checksum(ascii(group).encode())  # a name may be too long for a path
    return f"trajstore/metadata/{name:016x}.json"


def _path_for_archive(archive: ArchiveReader) -> str:
    return _SHARED if archive.read_record(_SHARED) else _METADATA


def metadata_of_archive(archive: ArchiveReader) -> dict[str, Any]:
    """Return the metadata that holds for all groups."""
    return _read_metadata(archive, _path_for_archive(archive))


def metadata_of_group(archive: ArchiveReader, group: str | None) -> dict[str, Any]:
    return _read_metadata(archive, _path_for(group))


def _read_metadata(archive: ArchiveReader, path: str) -> dict[str, Any]:
    data = archive.read_record(path) or b"{}"
    try:
        found = json.loads(data) if len(data) <= limits.METADATA_BYTES else None
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict) or limits.too_deep(found):
        raise DamageError(f"{archive.name}: its metadata is no JSON object within the limits.")
    return _secrets.masked(found)  # which earlier releases did not do when they stored it


def record_to_copy(archive: ArchiveReader, path: str) -> bytes:
    """Return any record's bytes, with the secrets masked that an earlier release has stored."""
    data = archive.read_record(path) or b""
    return secret_files.masked_json(data) if path.startswith(_WITH_HYPERPARAMETERS) else data


def update_metadata(writer: Writer, changes: Mapping[str, Any], group: bool = False) -> None:
    history = writer.history
    path = _path_for(history.group_name) if group else _path_for_archive(history.archive)
    before = _read_metadata(history.archive, path)
    after = checks.metadata(history.name, before | checks.metadata(history.name, changes))
    if after != before:
        writer.write_record(path, json.dumps(after).encode(), copied=True)


def write_group_metadata(writer: Writer, group: str, metadata: Mapping[str, Any]) -> None:
    writer.write_record(_path_for(group), json.dumps(metadata).encode(), copied=True)


def is_metadata(path: str) -> bool:
    return path.startswith(_WITH_HYPERPARAMETERS[0])


def path_within(group: str, path: str) -> str:
    """Return the path of a record, or of an attachment, with a group's name before its own."""
    if path.startswith(_FOLDER):
        return _path(f"{group}/") + path.removeprefix(_FOLDER)
    return f"{quote(group, safe='', errors='surrogatepass')}/{path}"


def clear_group_metadata(writer: Writer) -> None:
    if writer.history.archive.read_record(path := _path_for(writer.history.group_name)):
        writer.write_record(path, b"", copied=True)


def metadata_after_renaming(
    archive: ArchiveReader, former: Mapping[str | None, str | None], emptied: str | None
) -> dict[str, bytes]:
    """Return the records that let groups keep their metadata. `former` has each one's old name."""
    moved = {_path_for(new): record_to_copy(archive, _path_for(old)) for new, old in former.items()}
    records = moved | {_path_for(emptied): b""}
    return {path: data for path, data in records.items() if data or archive.read_record(path)}


def attach(writer: Writer, name: str, data: bytes) -> None:
    if not isinstance(name, str) or not isinstance(data, bytes | bytearray | memoryview):
        raise UsageTypeError(
            f"{writer.history.name}: an attachment is a name and bytes, found {name!r:.80} and "
            f"{type(data).__name__}. Serialize an object first, as with pickle.dumps."
        )
    if len(path := _path(name)) > 255:
        raise UsageError(f"{writer.history.name}: the attachment's name is too long: {name!r:.80}.")
    writer.write_record(path, bytes(data), copied=True)


def _path(name: str) -> str:
    return _FOLDER + quote(name, safe="", errors="surrogatepass")


class Attachments(Mapping[str, bytes]):
    def __init__(self, history: History) -> None:
        self._history = history

    def __getitem__(self, name: str) -> bytes:
        data = self._history.archive.read_record(_path(str(name)))
        if data is None:
            raise NotFoundError(
                f"{self._history.name}: no attachment {name!r}. It has: {text.listing(self)}."
            )
        return data

    def __iter__(self) -> Iterator[str]:
        paths = self._history.archive.record_paths(own=False)
        names = (path[len(_FOLDER) :] for path in paths if path.startswith(_FOLDER))
        return (unquote(name, errors="surrogatepass") for name in names)

    def __len__(self) -> int:
        return sum(1 for _ in self)
