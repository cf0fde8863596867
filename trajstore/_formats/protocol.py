"""What a layout offers the layers above it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trajstore._base.moments import Measures
from trajstore._base.types import Description, FrameInfo, ModelPart, NewFrame, Schema, Snapshot


class FrameReader(Protocol):
    """One stored frame, opened. Arrays come back read-only."""

    schema: Schema

    @property
    def metadata(self) -> Mapping[str, Any]: ...

    def read(self, slots: Sequence[int]) -> list[np.ndarray]: ...

    def read_elements(self, slot: int, start: int, stop: int) -> np.ndarray:
        """A run of a flattened numeric tensor, decoding as little else as possible."""

    def digest(self, slot: int) -> int:
        """Equal for equal bytes."""

    def bound(self, slot: int) -> float:
        """The most that any element is off from what was appended."""

    def given_digest(self, slot: int) -> int:
        """The digest of what was appended, before any tolerance."""
        return self.digest(slot)

    def since_keyframe(self) -> int:
        """How many frames must be decoded before this one can be."""
        return 0

    def measures(self) -> Measures | None:
        """What the writer noted of these very values, if anything."""
        return None

    def models(self) -> tuple[ModelPart, ...]: ...


class Group(Protocol):
    """One history. Reading is thread-safe; all writing comes from one thread at a time."""

    name: str | None
    keeps_order: bool  # whether a new frame always comes last, with names of its own

    def __len__(self) -> int: ...

    def info(self, position: int) -> FrameInfo: ...

    def infos(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]: ...

    def newest(self) -> int:
        """The position of the frame that was appended last."""

    def descriptions(self) -> list[Description]: ...

    def accept(self, frame: NewFrame) -> None:
        """Refuse what this layout cannot hold. Called before the frame is queued."""

    def accept_model(self, part: ModelPart) -> None: ...

    def open(self, info: FrameInfo, *, explain: bool = True) -> FrameReader:
        """With `explain`, an error takes the time to find every frame that the damage hits."""

    def tags(self) -> dict[str, int]: ...

    def amendments(self) -> int:
        """Grows whenever a frame that was there is changed, until the archive is opened anew."""

    def progress(self) -> Mapping[str, int]:
        """The last counts passed to `write_progress`."""

    def write_frame(self, frame: NewFrame, superseding: int | None) -> None: ...

    def write_values(self, position: int, snapshot: Snapshot) -> None:
        """Add tensors to a committed frame; they replace those of the same role and key."""

    def write_model(self, part: ModelPart) -> None: ...

    def write_tag(self, name: str, position: int) -> None: ...

    def write_progress(self, counts: Mapping[str, int]) -> None: ...


class Archive(Protocol):
    name: str  # the file's name, for messages
    id: str

    def size(self) -> int: ...

    def group_names(self) -> list[str | None]: ...

    def group(self, name: str | None) -> Group:
        """The group of that name; an empty one if there is none yet."""

    def restart_group(self, name: str | None) -> None: ...

    def record_paths(self, *, own: bool) -> list[str]:
        """The user's records; with `own`, also those of the layout that gtar's users may read."""

    def read_record(self, path: str) -> bytes | None: ...

    def accept_record(self, path: str) -> None: ...

    def write_record(self, path: str, data: bytes) -> None: ...

    def is_at(self, path: str) -> bool: ...

    def reader(self) -> "Archive":
        """The same archive, read-only and sharing no state with this object."""

    def refresh(self) -> bool:
        """Take in what was appended. False if that cannot be done without opening it anew."""

    def expose(self) -> None:
        """Let other readers see what is written. Must not raise."""

    def flush(self) -> None: ...

    def finish(self) -> None:
        """A writer's last flush."""

    def stop_writing(self) -> None:
        """Drop the lock. Reading goes on for as long as anyone holds this object."""

    def close(self) -> None: ...
