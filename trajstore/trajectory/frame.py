"""A frame as users see it: a lazy, read-only mapping of names to arrays."""

import copy
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

from trajstore._base import buffers, text
from trajstore._base.types import EXTRA, STATE
from trajstore._formats.codec import copying
from trajstore._frameworks import trees
from trajstore._history.stored import StoredFrame
from trajstore.trajectory import copies, display

_ANNOTATE = "run.annotate(frame, {}={{...}})"


def _read_only_copy(array: np.ndarray) -> np.ndarray:
    """Copy what the reader remembers, since `torch.from_numpy` writes even to a read-only array."""
    if 1 < array.nbytes < buffers.LEAST_BYTES and not array.dtype.hasobject:
        return np.ndarray(array.shape, array.dtype, array.tobytes())
    own = copying.own_copy(array)
    own.flags.writeable = False
    return own.view()


class Tensors(Mapping[str, np.ndarray]):
    """A frame's tensors of one role. Each is decoded when it is asked for."""

    def __init__(self, stored: StoredFrame) -> None:
        self._stored = stored

    def __getitem__(self, name: str) -> np.ndarray:
        return _read_only_copy(self._stored[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def values(self) -> ValuesView[np.ndarray]:
        """Return all the arrays, decoded in one pass."""
        return dict(self.items()).values()

    def items(self) -> ItemsView[str, np.ndarray]:
        """Return all `(name, array)` pairs, decoded in one pass."""
        arrays = self._stored.read()
        with self._stored.reader.lending():
            return dict(zip(self, map(_read_only_copy, arrays), strict=True)).items()

    def __repr__(self) -> str:
        return (
            f"<{self._stored.role} tensors of frame {self._stored.label!r}: {text.listing(self)}>"
        )


class Frame(Tensors):
    """The weights at one moment of training, as a mapping from names to read-only arrays.

    A tensor is decoded when you ask for it, so the archive must still be open. Two `Frame` objects
    are equal if they stand for the same stored frame.

    Example:
        frame = run[-1]
        print(frame.label, frame.metrics["loss"], frame["dense/kernel"].shape)
    """

    @property
    def index(self) -> int:
        """The frame's position in its group, or -1 if it is in no archive, as an average is."""
        return self._stored.index

    @property
    def label(self) -> str:
        """The frame's name, such as "17"."""
        return self._stored.label

    @property
    def time(self) -> float | None:
        """When the frame was appended, in seconds since 1970, or None if that is unknown."""
        return self._stored.info.time

    @property
    def metrics(self) -> dict[str, float]:
        """A copy of the frame's metrics. To store more, call `Trajectory.annotate`."""
        stored = self._stored
        return copies.of(
            stored.info.metrics, stored.title, "frame.metrics", _ANNOTATE.format("metrics")
        )

    @metrics.setter
    def metrics(self, _: object) -> None:
        raise AttributeError(
            f"{self._stored.title}: metrics cannot be set. Call `{_ANNOTATE.format('metrics')}`."
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the frame's metadata. To store more, call `Trajectory.annotate`."""
        own = copy.deepcopy(self._stored.metadata)
        return copies.of(own, self._stored.title, "frame.metadata", _ANNOTATE.format("metadata"))

    @property
    def extras(self) -> Mapping[str, np.ndarray]:
        """Arrays stored with the frame that are not weights."""
        return Tensors(self._stored.of_role(EXTRA))

    @property
    def state(self) -> Mapping[str, np.ndarray]:
        """The optimizer's and random generators' tensors; empty if the frame has none."""
        return Tensors(self._stored.of_role(STATE))

    def tree(self, framework: str = "numpy") -> Any:
        """Return a copy of what was appended, with its nesting and its plain values.

        A PyTorch module, optimizer or scheduler comes back as its `state_dict`, and a Keras model
        as a dict of its weights by name.

        Args:
            framework: Whose tensors to return: "numpy", "torch" or "jax".
        """
        return trees.tree(self._stored, framework)

    @property
    def exact(self) -> bool:
        """Whether every value is, bit for bit, what was appended, or what `dtype` made of it."""
        return self._stored.current_info.tolerance is None

    @property
    def tolerance(self) -> float:
        """The largest error of a weight, as a fraction of its tensor's RMS; 0 if it is exact."""
        return self._stored.current_info.tolerance or 0.0

    @property
    def bounds(self) -> dict[str, float]:
        """The largest absolute error that an element can have, for each weight by name."""
        self._stored.is_fixed = True
        return {name: self._stored.reader.bound(slot) for name, slot in self._stored.slots.items()}

    @property
    def epoch(self) -> int | None:
        """The trainer's number, from 0, of the epoch that led to this frame, or None."""
        return self._stored.info.fields.epoch

    @property
    def step(self) -> int | None:
        """The optimizer's step count at this frame, or None if it was not recorded."""
        return self._stored.info.fields.step

    @property
    def fit(self) -> int | None:
        """Which call of `fit` logged this frame, counted from 0, or None if none did."""
        return self._stored.info.fields.fit

    @property
    def parent(self) -> str | None:
        """The label of the frame that training branched from or jumped back to here, or None."""
        return parent.label if (parent := self._stored.info.fields.parent) else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Frame):
            return NotImplemented
        a, b = self._stored, other._stored
        return (a.archive_id, a.info.id) == (b.archive_id, b.info.id)

    def __hash__(self) -> int:
        return hash(self._stored.info.id)

    def __repr__(self) -> str:
        metrics = "".join(
            f" {name}={value:.4g}" for name, value in self._stored.info.metrics.items()
        )
        position = f" (#{self._stored.index})" if self._stored.index >= 0 else ""
        return text.printable(f"<Frame {self.label!r}{position}{metrics}>")

    def _repr_html_(self) -> str | None:
        return None if self._stored.origin.closed else display.frame_html(self._stored)


def unwrap(frame: Frame) -> StoredFrame:
    return frame._stored
