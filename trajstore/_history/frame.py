"""A frame as users see it: a lazy, read-only mapping of names to arrays."""

import copy
import functools
from collections.abc import ItemsView, Iterator, Mapping, Sequence, ValuesView
from typing import Any, Protocol

import numpy as np

from trajstore._base import text
from trajstore._base.types import ASSET, EXTRA, STATE, WEIGHT, FrameInfo, TensorSpec
from trajstore._formats.protocol import FrameReader
from trajstore._history import display
from trajstore.errors import NotFoundError

_NOUNS = {WEIGHT: "tensor", EXTRA: "extra", ASSET: "asset"}


class Origin(Protocol):
    """Where a frame's values are to be had."""

    @property
    def title(self) -> str: ...

    def contents(self, info: FrameInfo, archive_id: str) -> FrameReader: ...


class Tensors(Mapping[str, np.ndarray]):
    """A frame's tensors of one role. Each is decoded when it is asked for."""

    def __init__(self, origin: Origin, archive_id: str, info: FrameInfo, role: str) -> None:
        self._origin = origin
        self._archive_id = archive_id
        self._info = info
        self._role = role

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_contents", "_slots")}

    @functools.cached_property
    def _contents(self) -> FrameReader:
        return self._origin.contents(self._info, self._archive_id)

    @functools.cached_property
    def _slots(self) -> dict[str, int]:
        specs = self._contents.schema.tensors
        return {spec.name: slot for slot, spec in enumerate(specs) if spec.role == self._role}

    @property
    def _title(self) -> str:
        return f"{self._origin.title}: frame {self._info.label!r}"

    def _slot(self, name: str) -> int:
        if name not in self._slots:
            noun, names = _NOUNS.get(self._role, "tensor"), list(self._slots)
            raise NotFoundError(
                f"{self._title} has no {noun} {name!r}.{text.suggestion(name, names)} "
                f"It has: {text.listing(names)}."
            )
        return self._slots[name]

    def _specs(self) -> list[TensorSpec]:
        return [self._contents.schema.tensors[slot] for slot in self._slots.values()]

    def _read(self, names: Sequence[str] | None = None) -> list[np.ndarray]:
        """Several at once, which lets threads share the work."""
        return self._contents.read([self._slot(n) for n in (self if names is None else names)])

    def __getitem__(self, name: str) -> np.ndarray:
        return self._read([name])[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def values(self) -> ValuesView[np.ndarray]:
        return dict(self.items()).values()

    def items(self) -> ItemsView[str, np.ndarray]:
        return dict(zip(self, self._read(), strict=True)).items()

    def __repr__(self) -> str:
        return f"<{self._role} tensors of frame {self._info.label!r}: {text.listing(self)}>"


class Frame(Tensors):
    """The weights at one moment of training. Two are equal if they are the same stored frame."""

    def __init__(self, origin: Origin, archive_id: str, index: int, info: FrameInfo) -> None:
        super().__init__(origin, archive_id, info, WEIGHT)
        self._index = index

    @property
    def index(self) -> int:
        """Its position in its group; -1 for one that is in no archive, such as an average."""
        return self._index

    @property
    def label(self) -> str:
        return self._info.label

    @property
    def time(self) -> float | None:
        """When it was appended, in seconds since 1970."""
        return self._info.time

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self._info.metrics)

    @property
    def metadata(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self._contents.metadata))

    @property
    def extras(self) -> Mapping[str, np.ndarray]:
        """Arrays stored with the frame that are not weights."""
        return self._others(EXTRA)

    @property
    def state(self) -> Mapping[str, np.ndarray]:
        """What the archive holds of the optimizer and the random state; mostly empty."""
        return self._others(STATE)

    @property
    def exact(self) -> bool:
        """Whether every value is, bit for bit, what was appended."""
        return self._info.tolerance is None

    @property
    def tolerance(self) -> float:
        """No element is further off than this times its tensor's RMS; 0 if the frame is exact."""
        return self._info.tolerance or 0.0

    @property
    def bounds(self) -> dict[str, float]:
        """For each weight, the most that any of its elements is off."""
        return {name: self._contents.bound(slot) for name, slot in self._slots.items()}

    @property
    def epoch(self) -> int | None:
        """Keras's own number, counted from 0 or `initial_epoch`, of the epoch that led here."""
        return self._number("epoch")

    @property
    def step(self) -> int | None:
        """The optimizer's step count."""
        return self._number("step")

    @property
    def fit(self) -> int | None:
        """Which call of `fit` logged it, counted from 0."""
        return self._number("fit")

    @property
    def parent(self) -> str | None:
        """Where training jumped back or branched: the label of the frame that it went on from."""
        parent = self._info.fields.get("parent")
        return str(parent.get("label")) if isinstance(parent, dict) else None

    def _number(self, field: str) -> int | None:
        value = self._info.fields.get(field)
        return value if isinstance(value, int) else None

    def _others(self, role: str) -> Tensors:
        others = Tensors(self._origin, self._archive_id, self._info, role)
        others._contents = self._contents
        return others

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Frame):
            return NotImplemented
        return (self._archive_id, self._info.id) == (other._archive_id, other._info.id)

    def __hash__(self) -> int:
        return hash(self._info.id)

    def __repr__(self) -> str:
        metrics = "".join(f" {name}={value:.4g}" for name, value in self._info.metrics.items())
        position = f" (#{self._index})" if self._index >= 0 else ""
        return text.printable(f"<Frame {self.label!r}{position}{metrics}>")

    def _repr_html_(self) -> str | None:
        if getattr(self._origin, "closed", False):
            return None
        return display.frame_html(self._title, self._info, self._specs())
