"""One checkpoint on disk: its files, and reading all of them as one snapshot."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._base import dtypes, limits, secret_files, text
from trajstore._base.input_file import InputFile
from trajstore._base.nesting import CHECKPOINT, Reference, file_key
from trajstore._base.on_disk import LazyArrays, OnDisk, Values
from trajstore._base.types import ASSET, STATE, WEIGHT, Schema, Snapshot, TensorSpec
from trajstore._checkpoints.formats import (
    checkpoint,
    distributed,
    keras,
    pytorch,
    stable_baselines,
    torch_files,
    trainer_logs,
)
from trajstore._checkpoints.formats.checkpoint import Checkpoint, Progress
from trajstore._checkpoints.importing import kinds
from trajstore._frameworks import stateful
from trajstore._frameworks.binding import Binding, Stateful
from trajstore._history.naming import unique_names
from trajstore._storage.local import storage_error
from trajstore.errors import (
    FormatError,
    MissingFileError,
    MissingPackageError,
    StorageError,
    TrajstoreError,
)

TRAINER_STATE = "trainer_state.json"
STATE_FILE = re.compile(
    r"(^|[/_.-])(optim\w*|opt(?-i:[A-Z])?|sched\w*|scaler|rng|random_states?|sampler|dl_state_dict)"
    r"([/_.-]|$)|^global_step[0-9]+/",
    re.IGNORECASE,
)
_PIECE_BYTES = 16 << 20
_PEEKS = {
    pytorch.read_torch: pytorch.peek,
    distributed.read_folder: distributed.peek,
    stable_baselines.read_zip: stable_baselines.peek,
}


@dataclass(frozen=True)
class FoundCheckpoint:
    name: str  # what tells it from the others; without a suffix
    path: Path
    files: tuple[Path, ...]  # those that the reader takes
    reader: kinds.Reader
    others: Mapping[str, Path] = field(default_factory=dict)  # by their names within it
    run: tuple[str, ...] = ()  # the folders that were searched to find it

    def stamps(self) -> list[tuple[int, float]]:
        try:
            found = [one.stat() for one in (*self.files, *self.others.values())]
        except OSError as error:
            kind = _Missing if isinstance(error, FileNotFoundError) else _Inaccessible
            raise kind(str(storage_error(str(self.path), "read it", error))) from None
        return [(one.st_size, one.st_mtime) for one in found]

    @property
    def state_files(self) -> dict[str, Path]:
        return {name: path for name, path in self.others.items() if _is_state(name)}

    def peek(self) -> Progress:
        """Read only the checkpoint's progress, which is empty if the file cannot be read yet."""
        with contextlib.suppress(Exception):
            if TRAINER_STATE in self.others:
                return _of_trainer(self.others[TRAINER_STATE])
            if self.reader in _PEEKS:
                return _PEEKS[self.reader](self.files)
        return Progress()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (MissingPackageError, _Unreadable):
            raise
        except Exception as error:  # each library has errors of its own
            is_ours = isinstance(error, torch_files.UnsafeError)
            raise _Unreadable(
                f"{self.path}: cannot read this checkpoint "
                f"({text.printable(error) if is_ours else text.first_line(error)}). "
                "Move it away, or leave it out of the pattern."
            ) from error

    def read(
        self, *, with_state: bool = False, with_files: bool = False
    ) -> tuple[Snapshot, Checkpoint]:
        with self.reading():
            found = self.reader(self.files)
            if not any(one.role == WEIGHT for one in found.bindings):
                raise ValueError("it holds no weights")
            if TRAINER_STATE in self.others:
                found.progress = _of_trainer(self.others[TRAINER_STATE])
            bindings = found.bindings
            if not with_state:  # Keras 2 wants its metrics' sums back with the weights
                bindings = [
                    b for b in bindings if b.role != STATE or b.key.startswith(keras.METRICS)
                ]
            if with_files:
                bindings = bindings + self._of_files(found, with_state)
            return self._snapshot(bindings, found), found

    def _of_files(self, found: Checkpoint, with_state: bool) -> list[Binding]:
        bindings, files = [], dict(found.files)
        for name, path in self.others.items():
            if with_state or not _is_state(name):
                files[name], own = _other_file(name, path, found.secrets)
                bindings += own
            else:
                files[name] = {"kind": "left out"}
        is_bare = not self.others and all(_is_only_weights(one) for one in files.values())
        if is_bare:
            return []
        listing = Stateful(lambda: files, about=lambda: {"main": found.main})
        return stateful.pack(listing, CHECKPOINT, "checkpoint", ASSET) + bindings

    def _snapshot(self, bindings: list[Binding], found: Checkpoint) -> Snapshot:
        if len(bindings) > limits.TENSORS:
            raise ValueError(
                f"it has {len(bindings):,} tensors, and a frame holds {limits.TENSORS:,}"
            )
        specs: list[TensorSpec] = []
        values: list[Values] = []
        slots: dict[Hashable, int] = {}
        size = 0
        for one in bindings:
            tied = None if one.identity is None else slots.get((one.role, one.identity))
            like: Any = one.on_disk or (one.read() if tied is None else values[tied])
            slots.setdefault((one.role, one.identity), len(specs))
            dtype = "bytes" if one.on_disk and like.dtype == object else dtypes.name_of(like)
            specs.append(TensorSpec(one.key, one.name, dtype, tuple(like.shape), one.role, tied))
            if one.on_disk:
                elements = like.elements and partial(self._guarded, like.elements)
                like = replace(like, read=partial(self._guarded, like.read), elements=elements)
            values.append(like)
            size += (
                _PIECE_BYTES if one.on_disk and dtype == "bytes" else like.nbytes * (tied is None)
            )
        schema, arrays = Schema(tuple(unique_names(specs)), found.tree), LazyArrays(tuple(values))
        if size > checkpoint.IN_MEMORY_BYTES:
            return Snapshot(schema, arrays, found.models)
        loaded: list[np.ndarray] = []
        for slot, spec in enumerate(specs):
            loaded.append(arrays[slot] if spec.alias_of is None else loaded[spec.alias_of])
        return Snapshot(schema, tuple(loaded), found.models)

    def _guarded(self, read: Callable[..., np.ndarray], *span: int) -> np.ndarray:
        with self.reading():
            return read(*span)


class CheckpointError(TrajstoreError):
    """The fault lies with a checkpoint, and not with the archive that it is to go into."""


class _Unreadable(CheckpointError, FormatError):
    """The checkpoint's files make no sense."""


class _Inaccessible(CheckpointError, StorageError):
    """The system refuses to look at the checkpoint."""


class _Missing(CheckpointError, MissingFileError):
    """The checkpoint is gone."""


def _is_state(name: str) -> bool:
    """Return whether a file holds training state. A `scheduler_config.json` does not."""
    return bool(STATE_FILE.search(name)) and not name.endswith((".json", ".yaml", ".txt", ".py"))


def _is_only_weights(file: Mapping[str, Any]) -> bool:
    return file["kind"] == "safetensors" or file["value"] == Reference("")


def _other_file(name: str, path: Path, secrets: set[str]) -> tuple[dict[str, Any], list[Binding]]:
    """Return the entry and the tensors for a file that lies beside the weights.

    The names of the values that get masked are added to `secrets`.
    """
    role = STATE if _is_state(name) else ASSET
    if role == STATE and kinds.by_content(path) is pytorch.read_torch:
        with contextlib.suppress(ValueError, TypeError, MissingPackageError):  # then as bytes
            own = name.rpartition(".")[0] or name
            bindings = pytorch.pack_state(torch_files.load(path), own)
            return {"kind": "torch", "value": Reference(pytorch.state_key(own))}, bindings
    file, bindings = InputFile(path), []
    if file.size <= _PIECE_BYTES:
        data = secret_files.masked(name, file.read(0, file.size).tobytes(), secrets)
        read = partial(np.array, data, object)
        return {"kind": "bytes"}, [Binding(file_key(name, 0), name, read, None, role)]
    for number, start in enumerate(range(0, file.size, _PIECE_BYTES)):
        read = partial(_piece, file, start, min(_PIECE_BYTES, file.size - start))
        bindings.append(Binding(file_key(name, number), name, read, None, role))
        bindings[-1].on_disk = OnDisk(np.dtype(object), (), read)
    return {"kind": "bytes"}, bindings


def _piece(file: InputFile, start: int, size: int) -> np.ndarray:
    return np.array(file.read(start, size).tobytes(), object)


def _of_trainer(path: Path) -> Progress:
    return of_trainer_state(path.read_bytes())


def of_trainer_state(data: bytes) -> Progress:
    state = json.loads(data)
    step, epochs, every = state["global_step"], state.get("epoch"), state.get("save_steps")
    metrics = trainer_logs.metrics_at(state.get("log_history", ()), step)
    epoch = math.ceil(round(epochs, 9)) - 1 if epochs else None
    is_regular = isinstance(every, int) and every > 0 and step % every == 0
    history = trainer_logs.learned(state.get("log_history", ()))
    return Progress(epoch, step, metrics, every=every if is_regular else None, history=history)
