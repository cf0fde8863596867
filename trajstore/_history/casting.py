"""Storing weights in a shorter float type than they are trained in.

They are cast on their own device if no state file needs the originals, and else by the writer.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trajstore._base import dtypes, on_disk
from trajstore._base.on_disk import OnDisk, Values
from trajstore._base.types import WEIGHT, Schema, Snapshot
from trajstore._history.requests import Storing

_PIECE_BYTES = 256 << 10

_needs_originals = contextvars.ContextVar("needs_originals", default=True)
needs_originals = _needs_originals.get


@contextlib.contextmanager
def capturing(*, with_originals: bool) -> Iterator[None]:
    before = _needs_originals.set(with_originals)
    try:
        yield
    finally:
        _needs_originals.reset(before)


def is_wider(own: str | None, wanted: str) -> bool:
    is_wide = own in ("float32", "float64")
    return is_wide and dtypes.resolve(own).itemsize > dtypes.resolve(wanted).itemsize


def may_overflow(dtype: str) -> bool:
    """Whether ordinary values, such as a running variance, can be too large for a type."""
    return dtype == "float16"


def _overflows(snapshot: Snapshot, values: Values, dtype: str) -> bool:
    snapshot.wait()
    most = np.finfo(dtype).max
    sizes = map(np.abs, on_disk.pieces(values, _PIECE_BYTES))
    return any(((most < one) & (one < np.inf)).any() for one in sizes)


def as_in(schema: Schema, snapshot: Snapshot) -> Snapshot:
    """Ask for the casts that another frame was stored with."""
    casts = {one.key: one.dtype for one in schema.tensors if one.original}
    return replace(snapshot, casts=casts) if casts else snapshot


class Caster:
    def __init__(self) -> None:
        self._digests: dict[str, tuple[int, int]] = {}  # of frozen weights: before, and after

    def for_frame(self, snapshot: Snapshot, how: Storing) -> Snapshot:
        """Do a snapshot's casts, except where training may go on from the frame itself."""
        if snapshot.schema.has_state or not how.cast:
            return snapshot
        return self.cast(snapshot, spares_frozen=bool(how.state_files))

    def stored_forms(self, snapshot: Snapshot) -> list[Snapshot]:
        """Return a snapshot as it is, and as a frame may hold it."""
        choices = {False, bool(snapshot.live())} if snapshot.casts else ()
        return [snapshot, *(self.cast(snapshot, spares_frozen=one) for one in choices)]

    def cast(self, snapshot: Snapshot, *, spares_frozen: bool = False) -> Snapshot:
        """Return a snapshot with the casts that it asks for. They are done by its `wait`.

        State files can leave out only those frozen weights that the archive has as they are.
        """
        if not snapshot.casts:
            return snapshot
        specs, values = list(snapshot.schema.tensors), list(snapshot.values)
        todo: list[tuple[np.ndarray, np.ndarray]] = []
        for slot, spec in enumerate(specs):
            dtype, old = snapshot.casts.get(spec.key), values[slot]
            is_spared = spares_frozen and isinstance(old, OnDisk) and old.digest is not None
            if not dtype or spec.role != WEIGHT or not is_wider(spec.dtype, dtype) or is_spared:
                continue
            if spec.alias_of is not None and specs[spec.alias_of].dtype != dtype:
                continue
            if spec.alias_of is None and may_overflow(dtype) and _overflows(snapshot, old, dtype):
                continue
            specs[slot] = replace(spec, dtype=dtype, original=spec.dtype)
            if spec.alias_of is not None:
                values[slot] = values[spec.alias_of]
            elif isinstance(old, OnDisk):
                values[slot] = self._unread(spec.key, old, dtype)
            else:
                values[slot] = new = np.empty(spec.shape, dtypes.resolve(dtype))
                todo.append((new, old))
        if tuple(specs) == snapshot.schema.tensors:
            return snapshot
        wait = functools.partial(_fill, snapshot.wait, todo)
        schema = Schema(tuple(specs), snapshot.schema.tree)
        return replace(snapshot, schema=schema, wait=wait, casts={}).with_values(values)

    def _unread(self, key: str, tensor: OnDisk, dtype: str) -> Values:
        cast = replace(on_disk.cast(tensor, dtype), is_live=tensor.is_live)
        if tensor.digest is None or not tensor.is_live:
            return cast
        if self._digests.get(key, (None,))[0] != tensor.digest:
            self._digests[key] = tensor.digest, on_disk.digest_of(cast, dtype)
        return replace(cast, digest=self._digests[key][1])


def _fill(wait: Callable[[], None], todo: list[tuple[np.ndarray, np.ndarray]]) -> None:
    wait()
    while todo:
        new, old = todo[-1]
        for start, stop in on_disk.spans(old.size, old.itemsize, _PIECE_BYTES):
            new.reshape(-1)[start:stop] = dtypes.cast(old.reshape(-1)[start:stop], new.dtype.name)
        todo.pop()
