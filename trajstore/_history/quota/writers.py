"""Choosing the writer for an archive, by whether it has or is given a quota."""

from trajstore._base import text
from trajstore._formats import opening
from trajstore._formats.protocol import ArchiveWriter
from trajstore._formats.stretches.reading import has_stretches
from trajstore._history.quota import usage
from trajstore._history.quota.keeper import Keeper
from trajstore._history.quota.kept_group import KeptGroup
from trajstore._history.quota.rules import Quota
from trajstore._storage.location import Location
from trajstore._storage.metering import OverQuotaError
from trajstore._storage.protocol import Appendable
from trajstore.errors import LockedError, StorageError


class _KeptArchive(Keeper):
    def group(self, name: str | None) -> KeptGroup:
        return KeptGroup(self, name)


def writer_of(quota: Quota, file: Appendable, location: Location) -> ArchiveWriter:
    """Return the writer that suits a locked, packed archive and the quota that it is given."""
    plain = opening.packed_writer(file, location)
    if not (quota.is_set or has_stretches(plain.reader)):
        return plain
    try:
        is_new = not (has_stretches(plain.reader) or plain.reader.group_names())
        return _KeptArchive(file, location, quota, is_new)
    except OverQuotaError:
        used = usage.of_all_files(location)
        raise StorageError(
            f"{location}: it takes {text.size(used)} already, which leaves no room within "
            f"`max_size`, {text.size(quota.max_size or 0)}. Frames that were written without a "
            f"quota stay as they are. Raise it, or first run 'trajstore prune {location}' with "
            "--max-size or a rule."
        ) from None


def shared_with(archive: ArchiveWriter) -> Keeper:
    """Return the keeper of an archive that another writer in this process may have opened."""
    if not isinstance(archive, Keeper):
        raise LockedError(
            f"{archive.reader.name}: another writer in this process has it open without `max_size` "
            "or `keep`. Give that one the option too, or close it first."
        )
    return archive
