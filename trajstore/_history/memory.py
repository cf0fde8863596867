"""A frame that is in no archive: a checkpoint file's values, or an average.

Its tensors may be read or computed only when they are asked for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trajstore._base import on_disk
from trajstore._base.base_models import BaseName
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import FrameInfo, ModelPart, Snapshot, new_info
from trajstore._formats.protocol import FrameReader
from trajstore._history.stored import Origin, StoredFrame
from trajstore._storage.location import Location


@dataclass(eq=False)
class InMemory(FrameReader, Origin):
    snapshot: Snapshot
    metadata: Mapping[str, Any] = field(default_factory=dict)
    bounds: Sequence[float] = ()
    title: str = ""
    locations: Sequence[Location] = ()
    bases: Sequence[BaseName] = ()  # of the frames that it was made of
    has_pieces = True

    def __post_init__(self) -> None:
        self.schema = self.snapshot.read_only().schema

    def open_frame(self, frame: StoredFrame) -> FrameReader:
        return self

    def read(self, slots: Sequence[int]) -> list[np.ndarray]:
        arrays = [self.snapshot.arrays[slot] for slot in slots]
        for array in arrays if self.snapshot.is_lazy else ():
            array.flags.writeable = False
        return arrays

    def read_elements(self, slot: int, start: int, stop: int) -> np.ndarray:
        return on_disk.elements_of(self.snapshot.values[slot])(start, stop)

    def unread(self, slot: int) -> OnDisk:
        values = self.snapshot.values[slot]
        return values if isinstance(values, OnDisk) else super().unread(slot)

    def digest(self, slot: int) -> int:
        return on_disk.digest_of(self.snapshot.values[slot], self.schema.tensors[slot].dtype)

    def base_models(self) -> list[BaseName]:
        return list(self.bases)

    def bound(self, slot: int) -> float:
        return self.bounds[slot] if self.bounds else 0.0

    def models(self) -> tuple[ModelPart, ...]:
        return self.snapshot.models


def frame_of(title: str, label: str | FrameInfo, snapshot: Snapshot, **rest: Any) -> StoredFrame:
    info = new_info(label) if isinstance(label, str) else label
    return StoredFrame(InMemory(snapshot, title=title, **rest), "", -1, info)
