"""What the layers hand to each other: frames and models as plain data, free of any framework."""

import enum
import operator
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from trajstore._base import dtypes, on_disk
from trajstore._base.base_models import BaseChoice, BaseName
from trajstore._base.cached import cached
from trajstore._base.fields import FrameFields
from trajstore._base.on_disk import LazyArrays, OnDisk, Values

WEIGHT, STATE, ASSET, EXTRA, FIT = ROLES = ("weight", "state", "asset", "extra", "fit")
# In place of a schema's tree: the keys are another program's, and mean what it means by them.
BY_LAYER, BY_LAYER_H5, IN_ORDER = "keras_gtar", "keras_h5", "in_order"
KERAS_STORE, TF_CHECKPOINT = "keras_store", "tf_checkpoint"
# The names of running statistics and fixed tables.
UNTRAINED = re.compile(r"(variance|[_./]var|moving_mean|running_mean|/mean|mask|_freq)(#\d+)?$")


@dataclass(frozen=True)
class TensorSpec:
    key: str  # its place in the source's structure; what `restore` matches on
    name: str  # what people call it; unique among the frame's tensors of this role
    dtype: str
    shape: tuple[int, ...]
    role: str = WEIGHT
    alias_of: int | None = None  # the earlier slot that holds this tied tensor's values
    original: str | None = None  # the dtype that it was cast from, to be stored

    @cached
    def nbytes(self) -> int:
        return dtypes.byte_size(self.dtype, self.shape)


@dataclass(frozen=True)
class Schema:
    tensors: tuple[TensorSpec, ...]
    tree: Any = None  # the nesting of the source, as JSON

    @cached
    def has_state(self) -> bool:
        return any(spec.role == STATE for spec in self.tensors)

    @cached
    def slots_by_name(self) -> dict[str, dict[str, int]]:
        """The slots of each role's tensors. Frames share this, so never change it."""
        found: dict[str, dict[str, int]] = {}
        for slot, spec in enumerate(self.tensors):
            found.setdefault(spec.role, {})[spec.name] = slot
        return found

    @cached
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.tensors if spec.alias_of is None)


@dataclass(frozen=True)
class Custom:
    """A user's class or function that a config names."""

    name: str  # as the config spells it
    module: str
    qualname: str
    code: str  # digest of its bytecode
    python: str  # the version that compiled this bytecode
    pickle: Callable[[], bytes | None] = field(compare=False)  # read only when it is needed


@dataclass(frozen=True)
class Description:
    """A model's architecture, in enough detail to build the model anew."""

    fingerprint: str
    config: str | None  # the model's JSON, or None if it has none
    details: Mapping[str, Any]
    customs: tuple[Custom, ...] = ()


@dataclass(frozen=True)
class Training:
    """The settings that a Keras model was compiled with."""

    details: Mapping[str, Any]
    customs: tuple[Custom, ...] = ()


@dataclass(frozen=True)
class ModelPart:
    """One model of a frame."""

    key: str  # the prefix of its tensors' keys; "" where the frame is one model
    description: Description | None
    frozen: Mapping[str, Any]
    training: Training | None


_size_of = operator.attrgetter("nbytes")


def _at_once() -> None:
    pass


@dataclass(frozen=True)
class Snapshot:
    """Values copied out of a source. The writer may overwrite those that are writeable."""

    schema: Schema
    arrays: Sequence[np.ndarray]
    models: tuple[ModelPart, ...] = ()
    wait: Callable[[], None] = _at_once  # until a device has filled the arrays
    release: Callable[[], None] = _at_once  # says that training may change its live tensors now
    own_base: BaseName | None = None  # that a PEFT model was loaded from
    casts: Mapping[str, str] = field(
        default_factory=dict
    )  # by key: what a weight is to be stored as

    @property
    def nbytes(self) -> int:
        return sum(map(_size_of, self.schema.tensors if self.is_lazy else self.arrays))

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.arrays, LazyArrays)

    @property
    def values(self) -> Sequence[Values]:
        """Its tensors as it has them: as arrays, or not yet read."""
        return self.arrays.values if isinstance(self.arrays, LazyArrays) else self.arrays

    @property
    def held_bytes(self) -> int:
        if not self.is_lazy:
            return self.nbytes
        return sum(one.nbytes for one in self.values if not isinstance(one, OnDisk))

    def live(self) -> dict[int, OnDisk]:
        """Return, by slot, the tensors that were left in the model and not copied."""
        every = enumerate(self.values if self.is_lazy else ())
        return {slot: one for slot, one in every if isinstance(one, OnDisk) and one.is_live}

    def with_values(self, values: Iterable[Values]) -> "Snapshot":
        return replace(self, arrays=on_disk.as_arrays(values))

    def with_roles(self, roles: Collection[str]) -> "Snapshot":
        specs = self.schema.tensors
        return self.with_slots([slot for slot, spec in enumerate(specs) if spec.role in roles])

    def with_slots(self, kept: Sequence[int]) -> "Snapshot":
        specs = self.schema.tensors
        moved: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
        tensors = tuple(replace(specs[i], alias_of=moved.get(specs[i].alias_of)) for i in kept)
        arrays = on_disk.as_arrays(map(self.values.__getitem__, kept))
        return replace(self, schema=Schema(tensors, self.schema.tree), arrays=arrays)

    def without_state(self) -> "Snapshot":
        if not self.schema.has_state:
            return self
        return self.with_roles({spec.role for spec in self.schema.tensors} - {STATE, FIT})

    def with_fit_state(self, arrays: Mapping[str, np.ndarray]) -> "Snapshot":
        if not arrays:
            return self
        specs = (TensorSpec(k, k, dtypes.name_of(a), a.shape, FIT) for k, a in arrays.items())
        schema = Schema((*self.schema.tensors, *specs), self.schema.tree)
        return replace(self, schema=schema).with_values((*self.values, *arrays.values()))

    def read_only(self) -> "Snapshot":
        """Mark the arrays read-only, so that storing them with a tolerance cannot change them."""
        for array in self.values:
            if not isinstance(array, OnDisk):
                array.flags.writeable = False
        return self


class FrameKind(enum.Enum):
    """How a frame's weights came about. Each value is what follows the count in a label."""

    TRAINED = ""  # they follow from the frame before, if there is one
    START = ".start"  # a fit began with other weights than the last frame's
    END = ".end"  # weights were swapped in after the last step, such as the best or an average


@dataclass(frozen=True)
class FrameInfo:
    """What the index knows of a frame, without reading it."""

    id: str
    label: str
    time: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    fields: FrameFields = field(default_factory=FrameFields)
    digests: tuple[int, ...] = ()  # of its weights
    tolerance: float | None = None  # None if every value is exact
    has_state: bool = False
    location: Any = None  # the format's own business
    is_dropped: bool = False  # its values were deleted to make room
    may_move: bool = False  # a writer may yet store it anew, less exactly, or drop it

    @property
    def kind(self) -> FrameKind:
        """Tell whether a recorder stored these weights before a fit, during it, or after it."""
        # The format keeps the kind in the label, which only a recorder's frames are sure to follow.
        suffixes = self.label.split(".")[1:2]
        if self.fields.fit is None or suffixes not in (["start"], ["end"]):
            return FrameKind.TRAINED
        return FrameKind(f".{suffixes[0]}")


@dataclass(frozen=True)
class NewFrame:
    info: FrameInfo
    snapshot: Snapshot
    metadata: Mapping[str, Any]
    keyframe_interval: int | None  # None places them by what a chain costs to read
    store_models: bool = True
    tolerance: float | None = None
    # For values that came from a frame with an error of its own; `info.tolerance` is that frame's.
    inherited_bounds: tuple[float, ...] = ()
    # For pieces of larger tensors: a factor on the tolerance for each slot.
    scales: tuple[float, ...] = field(default=(), kw_only=True)
    # So many bytes of tensors stand on one earlier frame only, and the writer keeps no other.
    spared_bytes: int = field(default=0, kw_only=True)
    max_memory: int | None = field(default=None, kw_only=True)
    other_bytes: int = field(default=0, kw_only=True)  # of that, in use besides the snapshot
    is_the_last: bool = field(default=False, kw_only=True)  # so nothing is held for the next
    base_model: BaseChoice | None = field(default=None, kw_only=True)
    is_self_contained: bool = field(default=False, kw_only=True)  # it may need no base model
    compress: bool = True
    base: FrameInfo | None = None  # another group's frame, for a branch's first to stand on


def new_info(label: str, **rest: Any) -> FrameInfo:
    return FrameInfo(os.urandom(8).hex(), label, **rest)


def layer_key(layer: int, weight: int) -> str:
    return f"layer/{layer}/weight/{weight}"


def layer_place(key: str) -> tuple[int, int]:
    numbers = [int(step) if step.isdecimal() else 0 for step in key.split("/")[1::2]]
    layer, weight, *_ = *numbers, 0, 0
    return layer, weight


def checksum(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)


def tensor_digests(snapshot: Snapshot) -> list[int]:
    snapshot.wait()
    pairs = zip(snapshot.schema.tensors, snapshot.values, strict=True)
    return [on_disk.digest_of(values, spec.dtype) for spec, values in pairs]


def weights_digest(specs: Iterable[TensorSpec], digests: Iterable[int]) -> int:
    """Combine the digests of a frame's weights into one, whatever their names and order."""
    pairs = zip(specs, digests, strict=True)
    return weights_digest_of(np.array([one for spec, one in pairs if spec.role == WEIGHT], "u8"))


def weights_digest_of(digests: np.ndarray) -> int:
    return checksum(np.sort(digests))


def snapshot_digest(snapshot: Snapshot) -> int:
    return weights_digest(snapshot.schema.tensors, tensor_digests(snapshot))
