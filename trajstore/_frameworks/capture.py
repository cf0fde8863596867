"""Copying a source's values out, with a description of each model in it."""

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._base import dtypes, limits, on_disk, text
from trajstore._base.buffers import Buffers
from trajstore._base.nesting import LOOP
from trajstore._base.on_disk import OnDisk, Values
from trajstore._base.types import (
    ASSET,
    EXTRA,
    FIT,
    STATE,
    WEIGHT,
    ModelPart,
    Schema,
    Snapshot,
    TensorSpec,
)
from trajstore._formats.codec import copying
from trajstore._frameworks import in_place, registry, stateful
from trajstore._frameworks.binding import Binding, Stateful
from trajstore._frameworks.in_place import InPlace
from trajstore._frameworks.keras.describe import Describer
from trajstore._frameworks.keras.structure import Structure
from trajstore._frameworks.torch import gpu
from trajstore._frameworks.tree import Walk, cannot_store
from trajstore._history import casting
from trajstore._history.naming import unique_names
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError, UsageError, UsageTypeError


def _flat_layout(source: Any) -> list[Any] | None:
    """Return the keys, dtypes and shapes of a dict of plain, untied arrays; else None.

    Such a dict's schema follows from these alone.
    """
    if type(source) is not dict or len(set(map(id, arrays := source.values()))) < len(source):
        return None
    if set(map(type, source)) != {str} or set(map(type, arrays)) != {np.ndarray}:
        return None
    types = list(map(operator.attrgetter("dtype"), arrays))
    if any(one.kind in "OT" for one in set(types)):
        return None
    return [list(source), types, list(map(operator.attrgetter("shape"), arrays))]


def _nothing() -> None:
    pass


class Capturer:
    """Takes one writer's snapshots, and caches models' descriptions, which are slow to make."""

    def __init__(
        self,
        title: str,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
        dtype: str | None = None,
        max_memory: int | None = None,
    ) -> None:
        registry.load_all()
        self._include, self._exclude = include, exclude
        self._title, self._dtype = title, dtype
        self.unwraps = self.in_shards = False
        self.packs_state = True
        self.marked: Collection[str] = ()  # the keys of parts that count as state without a mark
        self.in_place: InPlace | None = None  # only for a writer that waits while it reads
        self.buffers, self._off_gpu = Buffers(), gpu.Copier(max_memory)
        self._models: dict[str, Structure] = {}
        self._describers: dict[str, Describer] = {}
        self._flat: tuple[list[Any], Schema] = [], Schema(())
        self._specs: tuple[list[tuple[Any, ...]], tuple[TensorSpec, ...]] = [], ()

    def snapshot(
        self,
        source: Any,
        extras: Mapping[str, Any] | None = None,
        with_state: bool = False,
        *,
        loop: Any = None,
        waits: bool = True,
    ) -> Snapshot:
        """Copy a source's tensors and `extras`, and `loop`, a training loop's own state.

        Without `waits`, a GPU may still be copying when this returns.
        """
        is_plain = extras is None and loop is None and not self.marked and not self._dtype
        layout = _flat_layout(source) if is_plain else None
        known, schema = self._flat
        # Walking costs more than a small array's bytes do.
        if layout and layout == known and self._has_room_for(schema):
            with self.buffers.lending():
                return Snapshot(schema, tuple(map(copying.own_copy, source.values())))
        walk = self.walk(source, with_state)
        snapshot = self.copy(walk, extras, loop)
        if waits:
            snapshot.wait()
        if layout and len(source) == len(snapshot.arrays):
            self._flat = layout, snapshot.schema
        return snapshot

    @property
    def pinned_bytes(self) -> int:
        return self._off_gpu.pinned_bytes

    def _has_room_for(self, schema: Schema) -> bool:
        return not self.in_place or self.in_place.has_room_for(schema.nbytes)

    def copy_of_frame(
        self, frame: StoredFrame, extras: Mapping[str, Any] | None, with_state: bool
    ) -> Snapshot:
        """Copy a frame's weights together with its models, so that `load` can rebuild them."""
        roles = (WEIGHT, ASSET, STATE, FIT) if with_state else (WEIGHT, ASSET)
        whole = frame.snapshot().with_roles(roles)
        specs = whole.schema.tensors
        chosen = self._chosen(
            [Binding(one.key, one.name, lambda: None, None, one.role) for one in specs]
        )
        places = {(one.role, one.key) for one in chosen}
        kept = whole.with_slots(
            [at for at, one in enumerate(specs) if (one.role, one.key) in places]
        )
        more = self.read(self._of_extras(extras))
        more.wait()
        moved = (replace(one, alias_of=None) for one in more.schema.tensors)
        schema = Schema((*kept.schema.tensors, *moved), kept.schema.tree)
        arrays = *map(dtypes.own_copy, kept.arrays), *more.arrays
        return Snapshot(schema, arrays, kept.models, casts=self._casts(specs))

    def _casts(self, tensors: Iterable[Binding | TensorSpec]) -> dict[str, str]:
        if (dtype := self._dtype) is None:
            return {}
        weights = (one for one in tensors if one.role == WEIGHT)
        return {one.key: dtype for one in weights if casting.is_wider(one.dtype, dtype)}

    def with_casts(self, bindings: list[Binding]) -> list[Binding]:
        """Have the weights copied out in `dtype`, unless they go with training state."""
        if not (casts := self._casts(bindings)) or any(one.role == STATE for one in bindings):
            return bindings
        if casting.may_overflow(self._dtype or ""):  # which the writer looks into
            return bindings
        return [
            replace(one, cast_to=casts.get(one.key)) if one.role == WEIGHT else one
            for one in bindings
        ]

    def _of_extras(self, extras: Mapping[str, Any] | None) -> list[Binding]:
        if extras is not None and not isinstance(extras, Mapping):
            raise UsageTypeError(
                f"{self._title}: expected a dict of arrays for `extras`, "
                f"found {type(extras).__name__}."
            )
        return [] if extras is None else Walk(self._title, extras, EXTRA).bindings

    def read_and_drop(self, source: Any, with_state: bool) -> None:
        """Take part in a snapshot that another rank keeps, with one tensor in memory at a time."""
        seen = set()
        for one in self.bindings(self.walk(source, with_state), None, None):
            if one.identity is None or (one.role, one.identity) not in seen:
                one.read()
            seen.add((one.role, one.identity))

    def walk(self, source: Any, with_state: bool = False) -> Walk:
        options: dict[str, Any] = {"unwraps": self.unwraps, "marked": self.marked}
        options |= {"in_shards": self.in_shards, "packs_state": self.packs_state}
        walk = Walk(self._title, source, with_state=with_state, known=self._models, **options)
        self._models = walk.models
        return walk

    def copy(
        self, walk: Walk, extras: Mapping[str, Any] | None, loop: Any, keeps_state: bool = True
    ) -> Snapshot:
        bindings = self.bindings(walk, extras, loop, keeps_state)
        left, release = self.in_place.choose(bindings, walk) if self.in_place else ({}, _nothing)
        found = self.read(
            bindings if casting.needs_originals() else self.with_casts(bindings), left
        )
        schema, rest = (
            Schema(found.schema.tensors, walk.shape),
            (found.wait, release, walk.own_base),
        )
        return Snapshot(schema, found.arrays, self._parts(walk), *rest, self._casts(bindings))

    def bindings(
        self, walk: Walk, extras: Mapping[str, Any] | None, loop: Any, keeps_state: bool = True
    ) -> list[Binding]:
        """Return the bindings of everything to store: the source, the loop's state and extras."""
        for key, model in walk.models.items():
            if not model.is_built:
                raise ModelError(
                    f"{self._title}: the model {key or model.root.name!r} has no weights yet. "
                    "Build it first: give it a keras.Input, or call it on a batch."
                )
        every = walk.bindings + [one for many in walk.bundles for one in many.bindings()]
        bindings = self._chosen(every)
        if not keeps_state:
            bindings = [one for one in bindings if one.role != STATE]
        if loop is not None:
            frozen = in_place.frozen_keys(walk) if len(bindings) < len(every) else set()
            frozen -= {one.key for one in bindings}
            excluded = [one for one in every if one.key in frozen and in_place.size_of(one)]
            bindings = bindings + self._of_loop(loop, bindings, excluded)
        bindings = bindings + self._of_extras(extras)
        if len(bindings) > limits.TENSORS:
            raise UsageError(
                f"{self._title}: a frame holds at most {limits.TENSORS:,} tensors, found "
                f"{len(bindings):,}. Stack the small ones."
            )
        return bindings

    def read(self, bindings: list[Binding], left: Mapping[Hashable, OnDisk] = {}) -> Snapshot:
        """Copy the tensors, except those that are `left` in place, by their role and identity."""
        with self.buffers.lending():
            specs, arrays, wait = self._read(bindings, left)
        known, named = self._specs
        if specs != known:
            named = tuple(unique_names([TensorSpec(*fields) for fields in specs]))
            self._specs = specs, named
        return Snapshot(Schema(named), on_disk.as_arrays(arrays), (), wait)

    def _of_loop(
        self, state: Any, bindings: list[Binding], excluded: list[Binding]
    ) -> list[Binding]:
        """Bind a training loop's state. Where it has the weights again, it only refers to them.

        Of the frozen weights that are `excluded`, it keeps only digests.
        """
        weights: dict[Hashable, Any] = {one.identity: {"excluded": one.key} for one in excluded}
        if excluded:
            state = {**state, "omitted": {one.key: in_place.digest(one) for one in excluded}}
        weights |= {
            one.identity: {"weight": one.key}
            for one in reversed(bindings)
            if one.role == WEIGHT and one.identity is not None
        }
        try:
            return stateful.pack(Stateful(lambda: state), LOOP, "training", STATE, weights)
        except TypeError as error:
            raise cannot_store(self._title, "the training state", error) from None

    def _read(
        self, bindings: list[Binding], left: Mapping[Hashable, OnDisk]
    ) -> tuple[list[tuple[Any, ...]], list[Values], Callable[[], None]]:
        on_gpu = {
            (one.role, one.identity): one
            for one in bindings
            if one.on_gpu is not None and (one.role, one.identity) not in left
        }
        begun, wait = self._off_gpu.start(
            [one.on_gpu for one in on_gpu.values()], [one.cast_to for one in on_gpu.values()]
        )
        filling: dict[Hashable, Any] = {**dict(zip(on_gpu, begun, strict=True)), **left}
        specs: list[tuple[Any, ...]] = []
        arrays: list[Values] = []
        slots: dict[Hashable, int] = {}
        for one in bindings:
            tied = None if one.identity is None else slots.get((one.role, one.identity))
            try:
                if one.problem:
                    raise ValueError(one.problem)
                array: Any = filling.get((one.role, one.identity)) if tied is None else arrays[tied]
                if array is None and (array := registry.read(one)) is None:
                    continue
                dtype = dtypes.name_of(array)
                if array.ndim > limits.RANK:
                    raise ValueError(f"it has {array.ndim} axes, and at most {limits.RANK} fit")
            except (TypeError, ValueError) as error:
                raise cannot_store(self._title, one.name, error) from None
            slots.setdefault((one.role, one.identity), len(specs))
            original = one.dtype if one.cast_to == dtype else None
            specs.append((one.key, one.name, dtype, array.shape, one.role, tied, original))
            arrays.append(array)
        return specs, arrays, wait

    def _chosen(self, bindings: list[Binding]) -> list[Binding]:
        if self._include is None and not self._exclude:
            return bindings
        names = [one.name for one in bindings if one.role == WEIGHT]
        kept = {
            name
            for name in names
            if (self._include is None or any(text.matches(name, p) for p in self._include))
            and not any(text.matches(name, p) for p in self._exclude)
        }
        if names and not kept:
            raise UsageError(
                f"{self._title}: `include` and `exclude` leave none of {text.listing(names)}."
            )
        return [one for one in bindings if one.role != WEIGHT or one.name in kept]

    def model(self, model: Any) -> ModelPart:
        walk = Walk(self._title, model)
        if "" not in walk.models:
            raise UsageTypeError(
                f"{self._title}: expected a Keras model, found {type(model).__name__}. "
                "`append` stores other things."
            )
        return self._parts(walk)[0]

    def _parts(self, walk: Walk) -> tuple[ModelPart, ...]:
        self._describers = {
            key: self._describers.get(key) or Describer(self._title) for key in walk.models
        }
        return tuple(self._describers[key].part(key, model) for key, model in walk.models.items())
