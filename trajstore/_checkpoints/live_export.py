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
from typing import NamedTuple

import numpy as np

from trajstore._base.on_disk import OnDisk, Values
from trajstore._base.types import checksum
from trajstore._checkpoints import earlier_exports, merging
from trajstore._checkpoints.earlier_exports import STATUS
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
    is_empty = os.path.isdir(out.address) and not os.listdir(out.address)
    outputs.local_path(out, force or is_empty or _read_status(out.address) is not None)
    with contextlib.closing(_Folder(out, history.location, part, merge)) as folder:
        yield from following.newest_frames(history, timeout, folder.show)


class _Status(NamedTuple):
    files: list[str]  # that an export has written
    configs: dict[str, str]  # the checksums of the JSON files among them, as they were written


def _read_status(folder: str) -> _Status | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(Path(folder, STATUS).read_bytes())
        names = [name for name in outputs.files_in(folder) if name in stored["files"]]
        return _Status(names, {k: v for k, v in dict(stored["configs"]).items() if k in names})
    return None


class _Folder:
    def __init__(self, out: Location, archive: Location, part: str | None, merge: bool) -> None:
        self._out, self._archive, self._part, self._merge = out, archive, part, merge
        self._tensors: dict[tuple[str, str], Patched] = {}  # by file and name
        self._room = _ROOM
        self._lock = self._claim()

    def _claim(self) -> local.LockedFile:
        out = self._out
        with local.os_errors(out.name, "write it"):
            if not os.path.isdir(out.address):
                os.makedirs(out.address)
                permissions.limit(out.address, self._archive.address)
        try:
            return local.lock_directory(out.address, out.name)
        except LockedError:
            raise LockedError(f"{out}: another export keeps it up to date already.") from None

    def close(self) -> None:
        self._lock.close()

    def show(self, frame: StoredFrame) -> None:
        if not self._lock.is_at(self._out.address):  # someone has removed the folder
            self._lock.close()
            self._lock = self._claim()
        for base in frame.reader.base_models():
            outputs.refuse_replacing_base(base, self._out)
        old, kept = _read_status(self._out.address), dict[str, str]()
        announce = partial(self._announce, frame, old, kept)
        with outputs.staged_folder(self._out, True, frame.origin.locations, announce) as staged:
            new = self._stage(frame, staged)
            # A config that has not changed in the run stays as it is, so that users may edit it.
            kept.update(new.configs.items() & (old.configs.items() if old else ()))
            for name in kept:
                os.remove(os.path.join(staged, name))
        self._write_status(frame, new, is_whole=True)

    def _stage(self, frame: StoredFrame, staged: str) -> _Status:
        os.mkdir(staged)
        self._room, write = _ROOM, partial(self._write_tensors, staged)
        model = merging.merged(frame) if self._merge else frame
        hugging_face.write(model, staged, self._part, with_state=False, write_tensors=write)
        names = outputs.files_in(staged)
        configs = (name for name in names if name.endswith("config.json"))
        return _Status(
            names, {k: f"{checksum(Path(staged, k).read_bytes()):016x}" for k in configs}
        )

    def _announce(
        self,
        frame: StoredFrame,
        old: _Status | None,
        kept: dict[str, str],
        folder: str,
        new: Collection[str],
    ) -> Collection[str]:
        """Say that files are about to be replaced, and return the old ones that are to go."""
        files = {*(old.files if old else earlier_exports.of_transformers(self._out, folder, new))}
        files.discard(STATUS)
        self._write_status(frame, _Status([*files.union(new)], kept), is_whole=False)
        return files - kept.keys()

    def _write_status(self, frame: StoredFrame, status: _Status, *, is_whole: bool) -> None:
        info, path = frame.info, os.path.join(self._out.address, STATUS)
        about = {"whole": is_whole, "label": info.label, "step": info.fields.step, "id": info.id}
        text = json.dumps(about | {"files": sorted(status.files), "configs": status.configs})
        local.create(path, self._out.name, [text.encode()], replace=True).close()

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
