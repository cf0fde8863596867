"""What a format offers the layers above it: readers, and apart from them, writers."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from trajstore._base import dtypes, memory_use, on_disk
from trajstore._base.base_models import BaseChoice, BaseName
from trajstore._base.boxes import Box
from trajstore._base.fields import Counts, GroupKey
from trajstore._base.moments import Measures
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import (
    Description,
    FrameInfo,
    ModelPart,
    NewFrame,
    Schema,
    Snapshot,
)
from trajstore._formats.log_blocks import Block
from trajstore.errors import StorageError, UsageError


@dataclass(frozen=True)
class Features:
    # Unlike keras_gtar's layout, ours keeps frames in order, each with its own tensors and names,
    # and holds tolerances and training states.
    is_packed: bool
    segmented: bool = False  # others see a frame only once it is flushed


PACKED, GTAR = Features(is_packed=True), Features(is_packed=False)


class MovedError(StorageError):
    """A writer has stored a frame anew or dropped it, while it was being read."""


@dataclass(eq=False)
class Patched:
    """A tensor in someone else's memory, which a reader takes from one frame to another."""

    slot: int
    data: np.ndarray  # flat bytes
    digest: int = 0  # of what a reader has last put there; 0 if none has
    # What a reader keeps for the next step: the values of the frame before, or only their trend.
    earlier: np.ndarray | None = None
    earlier_digest: int = 0
    holds_trend: bool = False
    idle_steps: int = 0  # for which those were of no use


class FrameReader(Protocol):
    """One stored frame, opened. Arrays come back read-only."""

    schema: Schema
    metadata: Mapping[str, Any]
    is_sharded: bool = False  # then it may be larger than memory, and a digest takes reading
    has_pieces: bool = False  # whether `read_elements` costs less than reading the whole tensor
    newer_info: FrameInfo | None = None  # if it was stored anew after the index had been read

    def read(self, slots: Sequence[int]) -> list[np.ndarray]: ...

    def read_elements(self, slot: int, start: int, stop: int) -> np.ndarray:
        """Read a slice of a flattened numeric tensor, decoding as little else as possible."""
        return self.read([slot])[0].reshape(-1)[start:stop]

    def patch(self, tensors: Sequence[Patched], room: int) -> None:
        """Overwrite tensors with the frame's. They may keep `room` bytes to speed up the next."""
        for one in tensors:
            one.digest, filled = 0, 0
            for piece in on_disk.pieces(self.unread(one.slot)):
                data = np.ascontiguousarray(piece).view(np.uint8)
                one.data[filled : (filled := filled + data.size)] = data

    def lending(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which copies of its tensors may reuse memory of earlier frames."""
        return contextlib.nullcontext()

    def read_box(self, slot: int, box: Box) -> np.ndarray:
        if box.shape == (shape := self.schema.tensors[slot].shape):
            return self.read([slot])[0]
        rows, length = box.slices[0], math.prod(shape[1:])
        found = self.read_elements(slot, rows.start * length, rows.stop * length)
        return found.reshape(box.shape[0], *shape[1:])[(slice(None), *box.slices[1:])]

    def digest(self, slot: int) -> int:
        """Return a digest of a tensor's bytes, as they are read."""
        return on_disk.digest_of(FrameReader.unread(self, slot), self.schema.tensors[slot].dtype)

    def unread(self, slot: int) -> OnDisk:
        """Return a tensor that is read when it is needed, and of which little stays in memory."""
        spec = self.schema.tensors[slot]

        def read() -> np.ndarray:
            with memory_use.sparing():
                return self.read([slot])[0]

        def elements(start: int, stop: int) -> np.ndarray:
            with memory_use.sparing():
                return self.read_elements(slot, start, stop)

        in_pieces = self.has_pieces and spec.dtype not in dtypes.VARIABLE
        return OnDisk(
            dtypes.resolve(spec.dtype), spec.shape, read, elements=elements if in_pieces else None
        )

    def base_models(self) -> list[BaseName]:
        """List the bases outside the archive that some of the frame's tensors stand on."""
        return []

    def open_base_model(self) -> BaseChoice | None:
        """Open the latest of those, for a copy of the frame to stand on."""
        return None

    def is_in_base(self, slot: int) -> bool:
        """Return whether a tensor is a base's, so that the archive has none of its bytes."""
        return False

    def bound(self, slot: int) -> float:
        """Return the most by which any element of a tensor differs from what was appended."""
        return 0.0

    def given_digest(self, slot: int) -> int:
        """Return the digest of a tensor as it was appended, before any tolerance."""
        return self.digest(slot)

    def since_keyframe(self) -> int:
        """Return how many earlier frames must be decoded before this one can be."""
        return 0

    def measures(self) -> Measures | None:
        """Return the statistics that the writer noted of exactly these values, or None."""
        return None

    def models(self) -> tuple[ModelPart, ...]: ...

    def frozen(self) -> list[tuple[str, Mapping[str, Any]]]:
        """Return each model's key, with the record of what is frozen in it."""
        return [(part.key, part.frozen) for part in self.models()]


class Joiner(Protocol):
    """Reads sharded frames, whose values are in other files than the archive."""

    def join(self, frame: FrameReader, info: FrameInfo) -> FrameReader:
        """Return the whole frame that a stub stands for, or `frame` itself if it is no stub."""

    def reopen(self) -> "Joiner": ...

    def close(self) -> None: ...


class GroupReader(Protocol):
    """Reads the frames of one group, from any number of threads."""

    name: str | None
    left_out: Sequence[str] = ()  # the labels of frames that are there only in part

    @property
    def key(self) -> GroupKey:
        return self.name

    def __len__(self) -> int: ...

    def info(self, position: int) -> FrameInfo:
        return self.infos(position, position + 1)[0]

    def infos(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]: ...

    def newest(self) -> int:
        """Return the position of the frame that was appended last."""
        return len(self) - 1

    def last_written(self) -> int:
        """Like `newest`, but heed a frame that a resumed fit has put in an earlier one's place."""
        return self.newest()

    def dropped_count(self) -> int:
        """Return how many frames were dropped. Those have no position, but keep their serials."""
        return 0

    def total(self) -> int:
        """Return how many frames were ever appended."""
        return len(self)

    def serials(self) -> Sequence[int]:
        """Return, for each position, the number of frames that were appended before that one."""
        return range(len(self))

    def with_dropped(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]:
        """Return the frames of a range of serials, even if they were dropped. By default, all."""
        return self.infos(start, stop)

    def rules(self) -> dict[str, Any]:
        """Return what the last writer with a quota has said about the frames that are to stay."""
        return {}

    def hold_files(self) -> object:
        """Open the frames' files. While the result lives, a local writer cannot take them away."""
        return None

    def free_unused_memory(self) -> None:
        """Free what was kept for the next frame's arrays."""
        return

    def serial_of(self, label: str) -> int | None:
        """Return the serial of the frame with this label, even if it was dropped."""
        return self.labelled(label)

    def descriptions(self) -> list[Description]: ...

    def open(self, info: FrameInfo, *, explain: bool = True) -> FrameReader:
        """Open a frame. With `explain`, an error takes time to list every frame the damage hits."""

    def labelled(self, label: str) -> int | None: ...

    def tagged(self, name: str) -> int | None:
        return self.tags().get(name)

    def tags(self) -> dict[str, int]: ...

    def amendments(self) -> int:
        """Return a count that grows when a stored frame changes, until the archive is reopened."""
        return 0

    def stored_bytes(self, info: FrameInfo) -> int | None:
        """Return the bytes that a frame's own values take in this file; None if unknown."""
        return None

    def log_count(self) -> int:
        """Return a count that grows when metrics are logged between frames."""
        return 0

    def log_blocks(self) -> Sequence[Block]:
        """Return the metrics that were logged between frames, in the order of writing."""
        return ()

    def progress(self) -> Counts:
        """Return the last counts that were passed to `write_progress`."""


class ArchiveReader(Protocol):
    name: str  # the file's name, for messages
    id: str
    features: Features

    def size(self) -> int: ...

    def max_size(self) -> int | None:
        """Return the quota that the archive was last written under, or None."""
        return None

    def group_names(self) -> list[str | None]: ...

    def has_group(self, name: str | None) -> bool:
        return name in self.group_names()

    def group(self, name: str | None) -> GroupReader:
        """Return the group of that name, or an empty one if there is none yet."""

    def record_paths(self, *, own: bool) -> list[str]:
        """List the user's records; with `own`, also the format's own that gtar's users may read."""

    def read_record(self, path: str) -> bytes | None: ...

    def is_at(self, path: str) -> bool: ...

    def reopen(self) -> "ArchiveReader":
        """Return a new reader of the same archive, which shares no state with this one."""

    def refresh(self) -> bool:
        """Take in what was appended. Return False if that needs the archive to be reopened."""
        return False

    def close(self) -> None: ...


class GroupWriter(Protocol):
    """Writes one group's frames. All writing to an archive comes from one thread at a time."""

    reader: GroupReader

    def accept(self, frame: NewFrame | ModelPart) -> None:
        """Raise if this format cannot hold a frame or a model. Call it before queuing one."""
        return

    def held_bytes(self) -> int:
        """Return the size of the earlier values that it holds in memory for the next frame."""
        return 0

    def write_frame(self, frame: NewFrame, superseding: int | None) -> None: ...

    def write_values(self, position: int, snapshot: Snapshot, max_memory: int | None) -> None:
        """Add tensors to a committed frame; they replace those of the same role and key."""

    def write_results(
        self, position: int, metrics: Mapping[str, float], metadata: Mapping[str, Any]
    ) -> None:
        """Add metrics and metadata to a committed frame. Only the packed format stores them."""
        return

    def write_dropped(self, infos: Sequence[FrameInfo]) -> None:
        """Append frames without their values. Only the packed format stores them."""
        return

    def write_logs(self, blocks: Sequence[Block]) -> None:
        """Append metrics that have no frame. Only the packed format stores them."""
        return

    def write_model(self, part: ModelPart) -> None: ...

    def write_tag(self, name: str, position: int) -> None: ...

    def write_progress(self, counts: Counts) -> None: ...


class ArchiveWriter(Protocol):
    reader: ArchiveReader  # sees all that is written, and goes on working after `unlock`

    def group(self, name: str | None) -> GroupWriter: ...

    def restart_group(self, name: str | None) -> None: ...

    def set_aside(
        self, name: str | None, new_name: str, successor: str | None, records: Mapping[str, bytes]
    ) -> None:
        """Give a group a new name, and write the `records` with that.

        Its old name then stands for the group that was called `successor`, or for a new one.
        """

    def rename_groups(self, names: Sequence[tuple[str, str | None]]) -> None:
        """Give groups new names, in order and all at once. A new name of None drops the group."""
        raise UsageError(f"{self.reader.name}: this format cannot rename groups.")

    def accept_record(self, path: str, *, copied: bool) -> None:
        """Raise if a record may not be stored at `path`.

        A `copied` record is trajstore's own or another archive's, and may have a reserved path.
        """

    def write_record(self, path: str, data: bytes) -> None: ...

    def use_parity(self) -> None:
        """Protect what is written from now on with parity, if the format has any."""
        return

    def notice(self) -> str | None:
        """Return a message for the user if writing has had to go to another file, else None."""
        return None

    def expose(self) -> None:
        """Let other readers see what is written. Must not raise."""
        return

    def flush(self, *, final: bool = False) -> None: ...

    def unlock(self) -> None: ...
