"""Leaving frozen weights out of a state file, so that a large base model is written only once."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from trajstore._base import dtypes, nesting, text
from trajstore._base.keys import below
from trajstore._base.types import (
    ASSET,
    FIT,
    WEIGHT,
    FrameInfo,
    Schema,
    Snapshot,
    TensorSpec,
    checksum,
)
from trajstore._formats import checked, frame_json
from trajstore._formats.protocol import GroupReader
from trajstore._history import memory
from trajstore._history.stored import StoredFrame
from trajstore.errors import DamageError

_KEY, _ROLES = "frozen", (WEIGHT, ASSET)


def leave_out(snapshot: Snapshot, group: GroupReader) -> Snapshot:
    """Return the snapshot without the frozen weights that the group's last frame holds exactly."""
    specs, keys = snapshot.schema.tensors, nesting.frozen_keys(snapshot.schema.tree)
    keys |= {one.key for one in specs if below(one.key, nesting.FILES)}
    if not keys or not len(group) or snapshot.is_lazy:
        return snapshot
    digests: dict[int, int] = {}
    with contextlib.suppress(DamageError):
        last = group.open(info := group.info(len(group) - 1))
        known = {one.key: at for at, one in enumerate(last.schema.tensors) if one.role in _ROLES}
        for slot, spec in enumerate(specs):
            if spec.role in _ROLES and spec.alias_of is None and spec.key in keys:
                digest = checksum(dtypes.to_bytes(snapshot.arrays[slot], spec.dtype))
                if spec.key in known and last.digest(known[spec.key]) == digest:
                    digests[slot] = digest
    if not digests:
        return snapshot
    note = {"frame": info.id, "digests": list(digests.items())}
    note |= frame_json.schema_json(Schema(specs))
    kept = (at for at, one in enumerate(specs) if not {at, one.alias_of} & digests.keys())
    return snapshot.with_slots(list(kept)).with_fit_state(
        {_KEY: np.array(json.dumps(note), object)}
    )


def is_left_out(frame: StoredFrame) -> bool:
    return _KEY in frame.of_role(FIT)


def put_back(frame: StoredFrame, group: GroupReader, infos: Iterable[FrameInfo]) -> StoredFrame:
    """Return a state file's frame with its frozen weights read back in from the archive.

    They come from the state's own frame in the group, or from the one before.
    """
    own, faults = frame.snapshot(), []
    with checked.parsing(SimpleNamespace(name=frame.origin.title), "list of frozen weights", None):
        note = json.loads(frame.of_role(FIT)[_KEY].item())
        specs = frame_json.parse_schema(note).tensors
        wanted = {specs[slot].key: (specs[slot], digest) for slot, digest in note["digests"]}
        ids = frame.info.id, note["frame"]
    arrays = {
        (one.role, one.key): at for one, at in zip(own.schema.tensors, own.arrays, strict=True)
    }
    for info in (one for one in infos if one.id in ids and wanted):
        try:
            reader = group.open(info)
            found = {
                one.key: slot
                for slot, one in enumerate(reader.schema.tensors)
                if one.key in wanted and _is_same(one, reader.digest(slot), *wanted[one.key])
            }
            for key, array in zip(found, reader.read(list(found.values())), strict=True):
                arrays[wanted.pop(key)[0].role, key] = array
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
    whole = replace(own, schema=Schema(specs, own.schema.tree), arrays=values)
    return memory.frame_of(frame.origin.title, frame.info, whole, metadata=frame.reader.metadata)


def _is_same(spec: TensorSpec, digest: int, wanted: TensorSpec, wanted_digest: int) -> bool:
    ours, theirs = ((one.role, one.dtype, one.shape) for one in (spec, wanted))
    return ours == theirs and digest == wanted_digest
