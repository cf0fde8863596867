"""One history in the classic layout."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trajstore._base import dtypes, text
from trajstore._base.cached import cached
from trajstore._base.fields import Counts
from trajstore._base.types import (
    Description,
    FrameInfo,
    ModelPart,
    NewFrame,
    Snapshot,
    snapshot_digest,
)
from trajstore._formats import checked, frame_json
from trajstore._formats.gtar import limits, models, paths
from trajstore._formats.gtar.group_members import GroupMembers
from trajstore._formats.gtar.store import Store
from trajstore._formats.protocol import FrameReader, GroupReader, GroupWriter
from trajstore.errors import DamageError


class ClassicGroup(GroupReader, GroupWriter):
    def __init__(self, store: Store, name: str | None, warn: bool) -> None:
        self.name, self.reader = name, self
        self._store = store
        self._members = GroupMembers(store, name)
        self._infos: dict[str, FrameInfo] = {}
        self._pickled: set[Any] = set()
        self._accepted: Description | None = None
        self.left_out = self._members.broken
        if warn and self.left_out:
            text.warn(
                f"{store.name}: left out the frames {text.listing(self.left_out)}, whose records "
                "do not fit the stored shapes. They are torn, or of a model that was saved over; "
                "`handle.readPath` still reads their records."
            )

    @cached
    def _description(self) -> Description | None:
        return models.read_description(self._members)

    @cached
    def _notes(self) -> dict[str, Any]:
        return self._members.json(paths.NOTES)

    def __len__(self) -> int:
        return len(self._members.labels)

    def infos(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]:
        return [self._info(label) for label in self._members.labels[start:stop]]

    def _info(self, label: str) -> FrameInfo:
        if label not in self._infos:
            row = {"id": f"{self._members.prefix}{label}", "time": None, "digests": ()}
            row |= self._members.json(paths.frame_notes(label)) | {"label": label}
            with self._members.parsing(paths.frame_notes(label)):
                self._infos[label] = frame_json.parse_info(row, None)
        return self._infos[label]

    def labelled(self, label: str) -> int | None:
        labels = self._members.labels
        if not label.isprintable():  # it has no place in gtar's order
            return labels.index(label) if label in labels else None
        at = bisect.bisect_left(labels, paths.label_order(label), key=paths.label_order)
        return at if labels[at : at + 1] == [label] else None

    def newest(self) -> int:
        times = [info.time or 0 for info in self.infos()]
        return max(range(len(times)), key=lambda position: (times[position], position))

    def open(self, info: FrameInfo, *, explain: bool = True) -> "ClassicFrame":
        return ClassicFrame(self, info.label)

    def tags(self) -> dict[str, int]:
        labels = self._members.labels
        with self._members.parsing(paths.NOTES):
            tags = self._notes.get("tags", {}).items()
            return {tag: labels.index(label) for tag, label in tags if label in labels}

    def progress(self) -> Counts:
        with self._members.parsing(paths.NOTES):
            return frame_json.parse_counts(self._notes.get("counts", {}))

    def descriptions(self) -> list[Description]:
        return [self._description] if self._description else []

    def accept(self, frame: NewFrame | ModelPart) -> None:
        if isinstance(frame, ModelPart):
            return self._accept_model(frame)
        stored, snapshot = self._members, frame.snapshot
        places = limits.places_of(stored, frame)
        if not stored.places:
            stored.schema, stored.places = snapshot.schema, places
        limits.slots_in(stored, snapshot, places)
        if snapshot.models and frame.store_models:
            self._accept_model(snapshot.models[0])
            self._accepted = snapshot.models[0].description

    def _accept_model(self, part: ModelPart) -> None:
        limits.check_path(self._members, f"the group {self.name!r}", paths.DESCRIPTION)
        if len(self) or self._accepted:
            stored = self._accepted or self._description
            limits.check_model(self._store.name, stored, part.description)

    def write_frame(self, frame: NewFrame, superseding: int | None) -> None:
        stored, snapshot, label = self._members, frame.snapshot, frame.info.label
        slots = limits.slots_in(stored, snapshot, limits.places_of(stored, frame))
        digest = snapshot_digest(snapshot)
        notes = frame_json.info_row(frame.info) | {"digests": [digest], "metadata": frame.metadata}
        members: list[tuple[str, bytes]] = []
        for part in snapshot.models:
            if frame.store_models:
                self.write_model(part)
            notes["frozen"] = part.frozen
            if part.training:
                customs = part.training.customs
                notes["training"] = {
                    "details": part.training.details,
                    "customs": models.custom_rows(customs),
                }
                members += models.pickle_members(tuple(set(customs) - self._pickled))
                self._pickled.update(customs)
        tensors = list(zip(stored.schema.tensors, stored.places, slots, strict=True))
        if not stored.labels:
            names = frame_json.schema_json(stored.schema) | {"places": stored.places}
            members.append((paths.NAMES, checked.dump(names)))
            for spec, places, _ in tensors:
                members += [
                    (paths.shape(at), np.array(spec.shape, "<u4").tobytes()) for at in places
                ]
        members.append((paths.frame_notes(label), checked.dump(notes)))
        for place, dtype, slot in sorted((at, s.dtype, i) for s, many, i in tensors for at in many):
            members.append((paths.weight(place, label, dtype), snapshot.arrays[slot].tobytes()))
        self._write(members)
        self._infos[label] = frame_json.parse_info(notes, None)
        stored.last_written.pop(label, None)
        if superseding is None:
            bisect.insort(stored.labels, label, key=paths.label_order)

    def write_model(self, part: ModelPart) -> None:
        new, old = part.description, self._description
        if new and (old is None or (not len(self) and old.fingerprint != new.fingerprint)):
            self._write(list(models.description_members(new)))
            self._description = new

    def write_values(self, position: int, snapshot: Snapshot, max_memory: int | None) -> None:
        raise limits.refusal(self._store.name, "anything added to a frame afterwards")

    def write_tag(self, name: str, position: int) -> None:
        self._note(tags={**self._notes.get("tags", {}), name: self._members.labels[position]})

    def write_progress(self, counts: Counts) -> None:
        self._note(counts=counts._asdict())

    def _note(self, **changes: Any) -> None:
        self._write([(paths.NOTES, checked.dump(self._notes | changes))])
        self._notes |= changes

    def _write(self, members: list[tuple[str, bytes]]) -> None:
        self._store.write([(self._members.prefix + name, data) for name, data in members])


class ClassicFrame(FrameReader):
    def __init__(self, group: ClassicGroup, label: str) -> None:
        self._group, self._members, self._label = group, group._members, label
        self.schema = self._members.schema

    @cached
    def _notes(self) -> dict[str, Any]:
        return self._members.json(paths.frame_notes(self._label))

    @cached
    def metadata(self) -> Mapping[str, Any]:
        with self._members.parsing(paths.frame_notes(self._label)):
            return checked.json_value(dict(self._notes.get("metadata", {})))

    def _array(self, slot: int) -> np.ndarray:
        stored, spec = self._members, self.schema.tensors[slot]
        member = paths.weight(stored.places[slot][0], self._label, spec.dtype)
        data = stored.read(member, stored.written_before(self._label))
        if data is None or len(data) != spec.nbytes:
            raise DamageError(
                f"{stored.store.name}: frame {self._label!r}, {spec.name!r}: expected "
                f"{spec.nbytes} bytes, found {len(data or b'')}."
            )
        return dtypes.from_bytes(np.frombuffer(data, np.uint8), spec.dtype, spec.shape)

    def read(self, slots: Sequence[int]) -> list[np.ndarray]:
        return [self._array(slot) for slot in slots]

    def models(self) -> tuple[ModelPart, ...]:
        description = self._group._description
        return (models.read_part(self._members, description, self._notes),) if description else ()
