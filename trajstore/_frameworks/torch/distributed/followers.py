"""What the ranks other than 0 have in place of a writer."""

from trajstore._formats import opening
from trajstore._formats.protocol import GroupReader
from trajstore._history.history import History
from trajstore._history.queue import WriteQueue
from trajstore._storage.location import Location
from trajstore.errors import MissingFileError, UsageError


class FollowingHistory(History):
    """A history that catches up before a read, so it has every appended frame as rank 0's does."""

    is_behind, queue = False, WriteQueue()

    @property
    def group(self) -> GroupReader:
        if self.is_behind and not self.closed:
            self.queue.drain()
            self.is_behind = False
            if not self._archive.refresh():
                archive = opening.open_for_reading(self.location)
                self._attach(archive, archive.group(self.group_name), None)
        return super().group


class Follower:
    def __init__(
        self, location: Location, group: str | None, archive_id: str, queue: WriteQueue
    ) -> None:
        try:
            archive = opening.open_for_reading(location)
        except MissingFileError:
            archive = None
        if archive is None or archive.id != archive_id:
            raise UsageError(
                f"{location}: this rank does not see the archive that rank 0 writes. Give "
                "every rank "
                "the same one, in a bucket or on a file system that all share."
            )
        self.history = FollowingHistory(location, archive, archive.group(group))
        self.history.queue, self.written = queue, set[str]()

    def write_record(self, path: str, data: bytes, *, copied: bool = False) -> None:
        self.written.add(path)

    def annotate(self, position: int, metrics: object, metadata: object) -> None:
        self.written.add(f"the results of frame {position}")

    def tag(self, name: str, position: int) -> None:
        self.written.add(name)
