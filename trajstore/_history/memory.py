"""A frame that is in no archive: a checkpoint file's values, or an average."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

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

    def __post_init__(self) -> None:
        self.schema = self.snapshot.read_only().schema

    def open_frame(self, frame: StoredFrame) -> FrameReader:
        return self

    def read(self, slots: Sequence[int]) -> list[np.ndarray]:
        return [self.snapshot.arrays[slot] for slot in slots]

    def bound(self, slot: int) -> float:
        return self.bounds[slot] if self.bounds else 0.0

    def models(self) -> tuple[ModelPart, ...]:
        return self.snapshot.models


def frame_of(title: str, label: str | FrameInfo, snapshot: Snapshot, **rest: Any) -> StoredFrame:
    info = new_info(label) if isinstance(label, str) else label
    return StoredFrame(InMemory(snapshot, title=title, **rest), "", -1, info)
