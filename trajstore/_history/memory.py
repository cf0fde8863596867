"""A frame that is in no archive: a checkpoint file's values, or an average."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.types import STATE, FrameInfo, ModelPart, Schema, Snapshot, checksum
from trajstore._formats.protocol import FrameReader
from trajstore._history.frame import Frame


class _Held(FrameReader):
    def __init__(
        self, title: str, snapshot: Snapshot, metadata: Mapping[str, Any], bounds: Sequence[float]
    ) -> None:
        self.title = title
        self.schema = snapshot.schema
        self._metadata, self._bounds = metadata, bounds
        self._snapshot = snapshot
        for array in snapshot.arrays:
            array.flags.writeable = False

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._metadata

    def contents(self, info: FrameInfo, archive_id: str) -> "_Held":
        return self

    def read(self, slots: Sequence[int]) -> list[np.ndarray]:
        return [self._snapshot.arrays[slot] for slot in slots]

    def read_elements(self, slot: int, start: int, stop: int) -> np.ndarray:
        return self._snapshot.arrays[slot].reshape(-1)[start:stop]

    def digest(self, slot: int) -> int:
        return checksum(dtypes.to_bytes(self.read([slot])[0], self.schema.tensors[slot].dtype))

    def bound(self, slot: int) -> float:
        return self._bounds[slot] if self._bounds else 0.0

    def models(self) -> tuple[ModelPart, ...]:
        return self._snapshot.models


def frame_of(
    title: str,
    label: str | FrameInfo,
    snapshot: Snapshot,
    metadata: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    bounds: Sequence[float] = (),
) -> Frame:
    info = (
        FrameInfo(os.urandom(8).hex(), label, tolerance=tolerance)
        if isinstance(label, str)
        else label
    )
    return Frame(_Held(title, snapshot, metadata or {}, bounds), "", -1, info)


def snapshot_of(frame: Frame) -> Snapshot:
    """All that a frame holds, of every role."""
    contents = frame._contents
    arrays = contents.read(range(len(contents.schema.tensors)))
    return Snapshot(contents.schema, tuple(arrays), contents.models())


def without_state(snapshot: Snapshot) -> Snapshot:
    return with_roles(snapshot, {spec.role for spec in snapshot.schema.tensors} - {STATE})


def with_roles(snapshot: Snapshot, roles: Collection[str]) -> Snapshot:
    specs = snapshot.schema.tensors
    kept = [slot for slot, spec in enumerate(specs) if spec.role in roles]
    moved: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
    tensors = tuple(replace(specs[slot], alias_of=moved.get(specs[slot].alias_of)) for slot in kept)
    arrays = tuple(snapshot.arrays[slot] for slot in kept)
    return Snapshot(Schema(tensors, snapshot.schema.tree), arrays, snapshot.models)
