"""A frame that is in no archive: a checkpoint file's values, or an average."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trajstore._base.types import FrameInfo, ModelPart, Snapshot, new_info
from trajstore._formats.protocol import FrameReader
from trajstore._history.stored import Origin, StoredFrame


class _Held(FrameReader, Origin):
    def __init__(
        self, title: str, snapshot: Snapshot, metadata: Mapping[str, Any], bounds: Sequence[float]
    ) -> None:
        self._title, self._metadata, self._bounds = title, metadata, bounds
        self._snapshot, self.schema = snapshot.read_only(), snapshot.schema

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._metadata

    @property
    def title(self) -> str:
        return self._title

    def open_frame(self, frame: StoredFrame) -> FrameReader:
        return self

    def read(self, slots: Sequence[int]) -> list[np.ndarray]:
        return [self._snapshot.arrays[slot] for slot in slots]

    def bound(self, slot: int) -> float:
        return self._bounds[slot] if self._bounds else 0.0

    def models(self) -> tuple[ModelPart, ...]:
        return self._snapshot.models


def frame_of(
    title: str,
    label: str | FrameInfo,
    snapshot: Snapshot,
    metadata: Mapping[str, Any] | None = None,
    bounds: Sequence[float] = (),
) -> StoredFrame:
    info = new_info(label) if isinstance(label, str) else label
    return StoredFrame(_Held(title, snapshot, metadata or {}, bounds), "", -1, info)
