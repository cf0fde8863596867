"""A frame as the inner layers see it. Users get it wrapped in a `Frame`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from trajstore import _secrets
from trajstore._base import memory_use, text
from trajstore._base.cached import cached
from trajstore._base.on_disk import LazyArrays, OnDisk
from trajstore._base.types import ASSET, EXTRA, WEIGHT, FrameInfo, Schema, Snapshot, TensorSpec
from trajstore._formats.protocol import FrameReader, MovedError
from trajstore._storage.location import Location
from trajstore.errors import NotFoundError

_NOUNS = {EXTRA: "extra", ASSET: "asset"}


class Origin(Protocol):
    """The source of a frame's values: a group of an archive, or memory."""

    closed: bool = False

    @property
    def title(self) -> str: ...

    @property
    def locations(self) -> Sequence[Location]:
        """The archives that the values come from."""

    def open_frame(self, frame: "StoredFrame") -> FrameReader: ...


@dataclass(eq=False, repr=False)
class StoredFrame(Mapping[str, np.ndarray]):
    """A mapping from names to a frame's tensors of one role. Each is read only on demand."""

    origin: Origin
    archive_id: str  # "" for a frame in memory
    index: int
    info: FrameInfo
    role: str = WEIGHT
    is_fixed: bool = False  # it has told how exact it is, so it may not turn to a newer form

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("reader", "slots")}

    @cached
    def reader(self) -> FrameReader:
        return self.origin.open_frame(self)

    @cached
    def slots(self) -> dict[str, int]:
        return self.schema.slots_by_name.get(self.role, {})

    @property
    def current_info(self) -> FrameInfo:
        """Its row in the index, for the very values that it gives, which then stay the same."""
        if not self.info.may_move or (self.origin.closed and "reader" not in vars(self)):
            return self.info
        self.is_fixed = True
        return self.reader.newer_info or self.info

    @property
    def schema(self) -> Schema:
        return self.reader.schema

    @property
    def metadata(self) -> dict[str, Any]:
        """The frame's metadata, masking any secret that an earlier release stored in it."""
        return _secrets.masked(dict(self.reader.metadata))

    @property
    def label(self) -> str:
        return self.info.label

    @property
    def title(self) -> str:
        return f"{self.origin.title}: frame {self.label!r}"

    def slot(self, name: str) -> int:
        if name not in self.slots:
            noun, names = _NOUNS.get(self.role, "tensor"), list(self.slots)
            raise NotFoundError(
                f"{self.title} has no {noun} {name!r}.{text.suggestion(name, names)} "
                f"It has: {text.listing(names)}."
            )
        return self.slots[name]

    def specs(self) -> list[TensorSpec]:
        return [self.schema.tensors[slot] for slot in self.slots.values()]

    def read(self, names: Sequence[str] | None = None) -> list[np.ndarray]:
        """Read the named tensors, or all, in one call, which lets threads share the work."""
        slots = [*(self.slots.values() if names is None else map(self.slot, names))]
        try:
            return self.reader.read(slots)
        except MovedError:  # in a bucket, an open file does not outlive its name
            if self.is_fixed:
                raise
            self.reader = self.origin.open_frame(self)
            return self.reader.read(slots)

    def snapshot(self) -> Snapshot:
        """Read the frame's tensors of every role, and its models, into a snapshot."""
        arrays = self.reader.read(range(len(self.schema.tensors)))
        return Snapshot(self.schema, tuple(arrays), self.reader.models())

    @property
    def nbytes(self) -> int:
        return self.schema.nbytes

    @property
    def is_large(self) -> bool:
        """Whether the tools go through it in batches, and do not read it whole."""
        return self.nbytes > memory_use.LARGE_FRAME

    def unread(self, name: str) -> OnDisk:
        return self.reader.unread(self.slot(name))

    def unread_snapshot(self) -> Snapshot:
        """Return a snapshot whose tensors are read only when they are needed."""
        values = tuple(map(self.reader.unread, range(len(self.schema.tensors))))
        return Snapshot(self.schema, LazyArrays(values), self.reader.models())

    def snapshot_to_copy(self) -> Snapshot:
        return self.unread_snapshot() if self.is_large else self.snapshot()

    def of_role(self, role: str) -> "StoredFrame":
        others = replace(self, role=role)
        others.reader = self.reader
        return others

    def __getitem__(self, name: str) -> np.ndarray:
        return self.read([name])[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.slots)

    def __len__(self) -> int:
        return len(self.slots)

    def __contains__(self, name: object) -> bool:
        return name in self.slots
