"""Leaving frozen weights out of a state file, so that a large base model is written only once."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from trajstore._base import nesting, on_disk, text
from trajstore._base.keys import below
from trajstore._base.types import (
    ASSET,
    FIT,
    WEIGHT,
    FrameInfo,
    Schema,
    Snapshot,
    TensorSpec,
)
from trajstore._formats import checked, frame_json
from trajstore._formats.protocol import GroupReader
from trajstore._history import decodable, memory
from trajstore._history.stored import StoredFrame
from trajstore.errors import DamageError

_KEY, _ROLES = "frozen", (WEIGHT, ASSET)


def frozen_slots(snapshot: Snapshot) -> list[int]:
    specs, keys = snapshot.schema.tensors, nesting.frozen_keys(snapshot.schema.tree)
    keys |= {one.key for one in specs if below(one.key, nesting.FILES)}
    keys |= {specs[at].key for at, one in snapshot.live().items() if one.digest is not None}
    return [
        slot
        for slot, spec in enumerate(specs if keys else ())
        if spec.role in _ROLES and spec.alias_of is None and spec.key in keys
    ]


def _in_last_frame(snapshot: Snapshot, slots: list[int], group: GroupReader) -> dict[int, int]:
    """Return the digests of those of the slots that the group's last frame holds exactly."""
    specs, digests = snapshot.schema.tensors, {}
    with contextlib.suppress(DamageError):
        if slots and len(group):
            last = group.open(group.info(len(group) - 1))
            theirs = enumerate(last.schema.tensors)
            known = {one.key: at for at, one in theirs if one.role in _ROLES}
            for slot in (slot for slot in slots if specs[slot].key in known):
                digest = on_disk.digest_of(snapshot.values[slot], specs[slot].dtype)
                if last.digest(known[specs[slot].key]) == digest:
                    digests[slot] = digest
    return digests


def are_new(snapshot: Snapshot, group: GroupReader) -> bool:
    """Whether a snapshot has large frozen weights that the group does not hold yet."""
    slots = [at for at, one in snapshot.live().items() if one.digest is not None]
    slots = [at for at in slots if snapshot.schema.tensors[at].alias_of is None]
    return len(_in_last_frame(snapshot, slots, group)) < len(slots)


def leave_out(snapshot: Snapshot, group: GroupReader) -> Snapshot:
    """Return the snapshot without the frozen weights that the group's last frame holds exactly."""
    if not (digests := _in_last_frame(snapshot, frozen_slots(snapshot), group)):
        return snapshot
    specs, info = snapshot.schema.tensors, group.info(len(group) - 1)
    note = {"frame": info.id, "digests": list(digests.items())}
    note |= frame_json.schema_json(Schema(specs))
    kept = (at for at, one in enumerate(specs) if not {at, one.alias_of} & digests.keys())
    return snapshot.with_slots(list(kept)).with_fit_state(
        {_KEY: np.array(json.dumps(note), object)}
    )


def is_left_out(frame: StoredFrame) -> bool:
    return _KEY in frame.of_role(FIT)


class _Note(NamedTuple):
    specs: tuple[TensorSpec, ...]  # the whole list
    left_out: dict[str, tuple[TensorSpec, int]]  # by key, each with its digest
    frame: str  # the id of another frame that has them


def _note_of(frame: StoredFrame) -> _Note:
    with checked.parsing(SimpleNamespace(name=frame.origin.title), "list of frozen weights", None):
        note = json.loads(frame.of_role(FIT)[_KEY].item())
        specs = frame_json.parse_schema(note).tensors
        wanted = {specs[slot].key: (specs[slot], digest) for slot, digest in note["digests"]}
        return _Note(specs, wanted, note["frame"])


def keys_left_out(frame: StoredFrame) -> set[str]:
    return set(_note_of(frame).left_out) if is_left_out(frame) else set()


def put_back(frame: StoredFrame, group: GroupReader, infos: Iterable[FrameInfo]) -> StoredFrame:
    """Return a state file's frame with its frozen weights, which stay in the archive.

    They come from the state's own frame in the group, or from the one before.
    """
    own, faults, (specs, wanted, other) = frame.snapshot_to_copy(), [], _note_of(frame)
    if own.is_lazy:
        decodable.require(frame.reader)
    arrays = {
        (one.role, one.key): at for one, at in zip(own.schema.tensors, own.values, strict=True)
    }
    for info in (one for one in infos if one.id in (frame.info.id, other) and wanted):
        try:
            reader = group.open(info)
            found = {
                one.key: slot
                for slot, one in enumerate(reader.schema.tensors)
                if one.key in wanted and _is_same(one, reader.digest(slot), *wanted[one.key])
            }
            # A base is not needed until its tensors are, and then it reports for itself.
            decodable.require(reader, [at for at in found.values() if not reader.is_in_base(at)])
            for key, slot in found.items():
                arrays[wanted.pop(key)[0].role, key] = reader.unread(slot)
        except DamageError as error:
            faults.append(f" {error}")
    if missing := [
        one.name for one in specs if one.alias_of is None and (one.role, one.key) not in arrays
    ]:
        raise DamageError(
            f"{frame.origin.title}: it needs the frozen weights {text.listing(missing, 5)} from "
            f"its archive, which cannot give them.{''.join(faults[:1])}"
        )
    owners = (one if one.alias_of is None else specs[one.alias_of] for one in specs)
    values = tuple(arrays[one.role, one.key] for one in owners)
    whole = replace(own, schema=Schema(specs, own.schema.tree)).with_values(values)
    return memory.frame_of(frame.origin.title, frame.info, whole, metadata=frame.reader.metadata)


def _is_same(spec: TensorSpec, digest: int, wanted: TensorSpec, wanted_digest: int) -> bool:
    ours, theirs = ((one.role, one.dtype, one.shape) for one in (spec, wanted))
    return ours == theirs and digest == wanted_digest
