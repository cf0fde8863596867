"""`Trajectory.handle`: gtar's interface for a user's own records, on any archive, without gtar."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trajstore._history.history import History
from trajstore._history.writer import Writer
from trajstore.errors import DamageError, NotFoundError, UsageTypeError

# In the order of gtar's enums, so that its constants compare equal.
_FORMATS = {"f32": "<f4", "f64": "<f8", "i32": "<i4", "i64": "<i8", "u8": "u1", "u32": "<u4"}
_FORMATS["u64"] = "<u8"
_CONSTANT, _DISCRETE, _CONTINUOUS = range(3)
_RESOLUTIONS = (None, "uni", "ind")
_TYPED = re.compile(rf"(.*)\.({'|'.join(_FORMATS)})\.(uni|ind)", re.DOTALL)
# gtar returns these well-known per-particle records as rows.
_WIDTHS = {"position": 3, "velocity": 3, "center_of_mass": 3, "angular_momentum": 3, "image": 3}
_WIDTHS |= {"moment_inertia": 3, "orientation": 4, "angular_momentum_quat": 4, "virial": 6}


class Record:
    """The path of one of your own records, taken apart as `gtar.Record` does.

    In `"notes/frames/3/energy.f32.uni"`, the group is "notes", the index "3" and the name "energy".
    The two suffixes give the format and the resolution.

    Example:
        names = [record.getName() for record in run.handle.getRecordTypes()]
    """

    def __init__(self, path: str) -> None:
        steps = path.split("/")
        self._behavior, self._index, group, self._file = _CONSTANT, "", steps[:-1], steps[-1]
        if len(steps) > 2 and steps[-3] == "frames":
            self._behavior, self._index, group = _DISCRETE, steps[-2], steps[:-3]
        elif len(steps) > 2 and steps[-3] == "vars":
            self._behavior, self._index, self._file = _CONTINUOUS, steps[-1], steps[-2]
            group = steps[:-3]
        self._group = "/".join(group)
        typed = _TYPED.fullmatch(self._file)
        self._name: str = typed[1] if typed else self._file
        self._format: str = typed[2] if typed else "u8"
        self._resolution: str | None = typed[3] if typed else None

    def getGroup(self) -> str:
        """Return the folders in front of the record's name, or "" if there are none."""
        return self._group

    def getName(self) -> str:
        """Return the record's name, without its suffixes."""
        return self._name

    def getIndex(self) -> str:
        """Return the index of the record's frame, or "" if it has none."""
        return self._index

    def setIndex(self, index: str) -> None:
        """Point this object at the same record in another frame.

        Args:
            index: That frame's index.
        """
        self._index = index

    def nullifyIndex(self) -> str:
        """Clear the index, and return what it was."""
        index, self._index = self._index, ""
        return index

    def getBehavior(self) -> int:
        """Return the `gtar.Behavior`: 0 for constant, 1 for discrete, 2 for continuous."""
        return self._behavior

    def getFormat(self) -> int:
        """Return the type of the elements, as a value of `gtar.Format`."""
        return list(_FORMATS).index(self._format)

    def getResolution(self) -> int:
        """Return the `gtar.Resolution`: 0 for text, 1 for uniform, 2 for individual."""
        return _RESOLUTIONS.index(self._resolution)

    def getPath(self) -> str:
        """Return the record's path in the archive."""
        rest = (
            self._file,
            f"frames/{self._index}/{self._file}",
            f"vars/{self._file}/{self._index}",
        )
        return f"{self._group}/{rest[self._behavior]}" if self._group else rest[self._behavior]

    def _kind(self) -> tuple[Any, ...]:
        return self._group, self._name, self._behavior, self.getFormat(), self.getResolution()

    def __eq__(self, other: object) -> bool:
        return hasattr(other, "getPath") and other.getPath() == self.getPath()

    def __hash__(self) -> int:
        return hash(self.getPath())

    def __repr__(self) -> str:
        return f"Record({self.getPath()!r})"


class Handle:
    """Reads and writes records of your own, with the methods of `gtar.GTAR`.

    It works on any archive and does not need gtar, but accepts gtar's `Record` objects too.

    Example:
        with trajstore.Trajectory("run.tar", "a") as run:
            run.handle.writePath("frames/0/energy.f32.uni", [1.5])
            print(list(run.handle.recordsNamed("energy")))
    """

    def __init__(self, history: History, writing: Callable[[], Writer]) -> None:
        self._history = history
        self._writing = writing

    def writeBytes(self, path: str, contents: bytes, mode: Any = None) -> None:
        """Store bytes as a record.

        Args:
            path: The record's path in the archive.
            contents: The bytes.
            mode: gtar's compression level, which is ignored.
        """
        if not isinstance(path, str) or not isinstance(contents, bytes | bytearray | memoryview):
            raise UsageTypeError(
                f"{self._history.name}: expected a path and bytes, found {path!r:.80} and "
                f"{type(contents).__name__}."
            )
        self._writing().write_record(path, bytes(contents))

    def writeStr(self, path: str, contents: str, mode: Any = None) -> None:
        """Store text as a record, in UTF-8.

        Args:
            path: The record's path in the archive.
            contents: The text.
            mode: gtar's compression level, which is ignored.
        """
        self.writeBytes(path, contents.encode() if isinstance(contents, str) else contents)

    def writeArray(self, path: str, arr: Any, mode: Any = None, dtype: Any = None) -> None:
        """Store an array's elements as a record, without its shape.

        Args:
            path: The record's path in the archive.
            arr: The array.
            mode: gtar's compression level, which is ignored.
            dtype: The type to convert the elements to. By default, the array's own.
        """
        self.writeBytes(path, np.asarray(arr).astype(dtype or np.asarray(arr).dtype).tobytes())

    def writePath(self, path: str, contents: Any, mode: Any = None) -> None:
        """Store an array if the path ends in a type such as `.f32.uni`, and otherwise text.

        Args:
            path: The record's path in the archive.
            contents: The array, text or bytes.
            mode: gtar's compression level, which is ignored.
        """
        record = Record(path)
        if record.getResolution():
            self.writeArray(path, contents, dtype=_FORMATS[record._format])
        else:
            self.writeStr(path, contents)

    def writeRecord(self, rec: Any, contents: Any, mode: Any = None) -> None:
        """Store an array or text at a `Record`'s path, as `writePath` does.

        Args:
            rec: The `Record`.
            contents: The array, text or bytes.
            mode: gtar's compression level, which is ignored.
        """
        self.writePath(rec.getPath(), contents)

    def readBytes(self, path: str) -> bytes | None:
        """Return a record's bytes, or None if it is missing or empty.

        Args:
            path: The record's path in the archive.
        """
        return self._history.archive.read_record(path) or None

    def readStr(self, path: str) -> str | None:
        """Return a record's text, or None if it is missing or empty.

        Args:
            path: The record's path in the archive.
        """
        data = self.readBytes(path)
        return None if data is None else data.decode()

    def readPath(self, path: str) -> Any:
        """Return a record as an array if its path ends in a type, and otherwise as text.

        Bytes that are not UTF-8 come back as bytes. A missing record reads as empty.

        Args:
            path: The record's path in the archive.
        """
        record, data = Record(path), self.readBytes(path) or b""
        if not record.getResolution():
            try:
                return data.decode()
            except UnicodeDecodeError:
                return data
        dtype = np.dtype(_FORMATS[record._format])
        if len(data) % dtype.itemsize:
            raise DamageError(
                f"{self._history.name}: {path!r} has {len(data)} bytes, no whole {dtype}."
            )
        values, width = np.frombuffer(data, dtype).copy(), _WIDTHS.get(record.getName())
        return values.reshape(-1, width) if width and not values.size % width else values

    def getRecord(self, query: Any, index: str = "") -> Any:
        """Return the contents of a `Record`, as `readPath` does.

        Args:
            query: The `Record`.
            index: The index of the frame to read. By default, the one that `query` has.
        """
        record = Record(query.getPath())
        if index != "":
            record.setIndex(str(index))
        return self.readPath(record.getPath())

    def _records(self) -> list[Record]:
        return [Record(path) for path in self._history.archive.record_paths(own=True)]

    def getRecordTypes(
        self, group: str | None = None, group_prefix: str | None = None
    ) -> list[Record]:
        """Return one `Record`, without an index, for each kind of record in the archive.

        Args:
            group: Look only at the records of this group.
            group_prefix: Look only at groups whose names start with this, unless `group` is given.
        """
        kinds = {record._kind(): record for record in self._records()}
        records = [kinds[kind] for kind in sorted(kinds)]
        for record in records:
            record.nullifyIndex()
        if group is not None:
            return [record for record in records if record.getGroup() == group]
        return [record for record in records if record.getGroup().startswith(group_prefix or "")]

    def queryFrames(self, target: Any) -> list[str]:
        """Return the indices of the frames that have a kind of record, in order.

        Args:
            target: A `Record` of that kind.
        """
        kind = Record(target.getPath())._kind()
        return _in_order({one.getIndex() for one in self._records() if one._kind() == kind})

    def framesWithRecordsNamed(
        self, names: str | Sequence[str], group: str | None = None, group_prefix: str | None = None
    ) -> tuple[Any, list[str]]:
        """Find the frames that have all the named records.

        Args:
            names: A record's name, or several.
            group: Look only at the records of this group.
            group_prefix: Look only at groups whose names start with this, unless `group` is given.

        Returns:
            The `Record` (a list of them for several names) and the frames' indices, or `(None, [])`
            if a name is unknown.
        """
        known = {one.getName(): one for one in self.getRecordTypes(group, group_prefix)}
        records = [known.get(name) for name in ([names] if isinstance(names, str) else names)]
        if not records or None in records:
            return None, []
        frames = _in_order(set.intersection(*(set(self.queryFrames(one)) for one in records)))
        return (records if len(records) > 1 else records[0]), frames

    def recordsNamed(
        self, names: str | Sequence[str], group: str | None = None, group_prefix: str | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Yield `(index, contents)` for each frame that has all the named records.

        Args:
            names: A record's name, or several. With several, `contents` is a tuple.
            group: Look only at the records of this group.
            group_prefix: Look only at groups whose names start with this, unless `group` is given.
        """
        found, frames = self.framesWithRecordsNamed(names, group, group_prefix)
        for frame in frames:
            if isinstance(found, list):
                yield frame, tuple(self.getRecord(record, frame) for record in found)
            else:
                yield frame, self.getRecord(found, frame)

    def staticRecordNamed(
        self, name: str, group: str | None = None, group_prefix: str | None = None
    ) -> Any:
        """Return the contents of a record that belongs to no frame.

        Args:
            name: The record's name.
            group: Look only at the records of this group.
            group_prefix: Look only at groups whose names start with this, unless `group` is given.
        """
        for record in self.getRecordTypes(group, group_prefix):
            if record.getName() == name:
                return self.getRecord(record)
        raise NotFoundError(f"{self._history.name}: there is no record named {name!r}.")


def _in_order(indices: set[str]) -> list[str]:
    return sorted(indices, key=lambda index: (len(index), index))
