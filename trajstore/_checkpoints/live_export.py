"""Keeping a folder for `from_pretrained` equal to a run's newest frame.

Each file is replaced in one step, and never changed, so a server that has it open is not disturbed.
"""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from trajstore._base.on_disk import OnDisk, Values
from trajstore._checkpoints import earlier_exports, merging
from trajstore._checkpoints.formats import arrays, hugging_face
from trajstore._formats import safetensors
from trajstore._formats.protocol import Patched
from trajstore._history import following
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._storage import local, permissions
from trajstore._storage.location import Location
from trajstore._tools import outputs
from trajstore.errors import LockedError

STATUS = "trajstore_status.json"
_ROOM = 64 << 20  # for values of the frame before


def follow(
    history: History,
    out: Location,
    *,
    force: bool,
    part: str | None,
    merge: bool,
    timeout: float | None,
) -> Iterator[StoredFrame]:
    """Yield each frame as soon as the folder is whole with it."""
    outputs.refuse_same(history.location, out)
    status, path = _status(out.address), out.address
    is_empty = os.path.isdir(path) and not os.listdir(path)
    outputs.local_path(out, force or is_empty or status is not None)
    with local.os_errors(out.name, "write it"):
        if not os.path.isdir(path):
            os.makedirs(path)
            permissions.limit(path, history.location.address)
    try:
        lock = local.lock_directory(path, out.name)
    except LockedError:
        raise LockedError(f"{out}: another export keeps it up to date already.") from None
    with contextlib.closing(lock):
        yield from following.newest_frames(history, timeout, _Folder(out, part, merge).show)


def _status(folder: str) -> list[str] | None:
    """Return the files that an earlier export of this kind has written, if there was one."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        names = json.loads(Path(folder, STATUS).read_bytes())["files"]
        return [name for name in outputs.files_in(folder) if name in names]
    return None


class _Folder:
    def __init__(self, out: Location, part: str | None, merge: bool) -> None:
        self._out, self._part, self._merge = out, part, merge
        self._tensors: dict[tuple[str, str], Patched] = {}  # by file and name
        self._room = _ROOM

    def show(self, frame: StoredFrame) -> None:
        for base in frame.reader.base_models():
            outputs.refuse_replacing_base(base, self._out)
        announce = partial(self._announce, frame)
        with outputs.staged_folder(self._out, True, frame.origin.locations, announce) as staged:
            os.mkdir(staged)
            self._room, write = _ROOM, partial(self._write_tensors, staged)
            model = merging.merged(frame) if self._merge else frame
            hugging_face.write(model, staged, self._part, with_state=False, write_tensors=write)
            names = outputs.files_in(staged)
        self._write_status(frame, names, is_whole=True)

    def _announce(self, frame: StoredFrame, folder: str, new: Collection[str]) -> Collection[str]:
        """Say that the files are about to be replaced, and return the old ones."""
        if (old := _status(folder)) is None:
            old = earlier_exports.of_transformers(self._out, folder, new)
        self._write_status(frame, {*old, *new}, is_whole=False)
        return old

    def _write_status(self, frame: StoredFrame, names: Collection[str], *, is_whole: bool) -> None:
        info, path = frame.info, os.path.join(self._out.address, STATUS)
        status = {"whole": is_whole, "label": info.label, "step": info.fields.step, "id": info.id}
        text = json.dumps(status | {"files": sorted(names)}).encode()
        local.create(path, self._out.name, [text], replace=True).close()

    def _write_tensors(
        self, staged: str, tensors: Mapping[str, Values], path: str, metadata: Mapping[str, str]
    ) -> None:
        """Write a file by patching the tensors of the one before, which spares their chains."""
        file, old = os.path.relpath(path, staged), dict[str, OnDisk]()
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            old, _ = safetensors.read(Path(self._out.address, file))
        patched = dict(tensors)
        for name, new in tensors.items():
            is_alike = name in old and (old[name].dtype, old[name].shape) == (new.dtype, new.shape)
            if isinstance(new, OnDisk) and new.stored and new.nbytes and is_alike:
                read = partial(self._patched, (file, name), old[name], new)
                patched[name] = replace(new, read=read, elements=None)
        arrays.write_safetensors(patched, path, metadata)

    def _patched(self, key: tuple[str, str], old: OnDisk, new: OnDisk) -> np.ndarray:
        reader, slot = new.stored
        values, nothing = np.require(old.read(), requirements="W"), np.empty(0, np.uint8)
        tensor = self._tensors.setdefault(key, Patched(slot, nothing))
        tensor.slot, tensor.data = slot, values.reshape(-1).view(np.uint8)
        try:
            reader.patch([tensor], self._room)
        finally:
            tensor.data = nothing
        self._room -= 0 if tensor.earlier is None else tensor.earlier.size
        return values
