"""Noting where a tf.data pipeline stands between two epochs, and putting it there without reading.

Where each epoch is one pass, that is how many iterators were made, since each moves the seeds of
shuffling on. Where one iterator outlasts an epoch, TensorFlow's own checkpoint of it is needed.
"""

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trajstore._base import text
from trajstore._frameworks.keras import which_keras
from trajstore._trainers.keras import tf_data
from trajstore._trainers.keras.running import RunningFit

LARGEST_ITERATOR = 256 << 20  # bytes, which go into every state file
_MADE = "_trajstore_iterators"  # on a dataset, where the count outlasts a fit
_IGNORE_EXTERNAL_STATE = 1
_TRIES = 100


@functools.cache
def _watched_class(kind: type) -> type:
    def iterate(dataset: Any) -> Any:
        return dataset._trajstore_watch.made(kind.__iter__(dataset))  # type: ignore[attr-defined]

    return type(kind.__name__, (kind,), {"__iter__": iterate, "__module__": kind.__module__})


class WatchedDataset:
    """Sees each iterator that is made of a dataset, until it is released."""

    def __init__(self, dataset: Any, *, counts_batches: bool = False) -> None:
        self.dataset, self._counts_batches, self.users = dataset, counts_batches, 1
        self.variables = tf_data.variables(dataset)
        self.latest: Any = None  # the iterator that was made last
        self.batches = 0  # taken from that one, if they are counted
        self.next_state: tuple[bytes, int] | None = None  # for the next iterator, with its batches
        vars(dataset).setdefault(_MADE, 0)
        self._class = dataset.__class__
        dataset._trajstore_watch = self
        dataset.__class__ = _watched_class(self._class)

    @classmethod
    def of(cls, dataset: Any, *, counts_batches: bool = False) -> "WatchedDataset":
        known: WatchedDataset | None = vars(dataset).get("_trajstore_watch")
        if known is None:
            return cls(dataset, counts_batches=counts_batches)
        known.users += 1  # a second logger, or validation on the training data
        return known

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.dataset.__class__, self.latest = self._class, None
            del self.dataset._trajstore_watch

    @property
    def count(self) -> int:
        return int(vars(self.dataset)[_MADE])

    def made(self, iterator: Any) -> Any:
        if not sys.modules["tensorflow"].executing_eagerly():
            return iterator
        vars(self.dataset)[_MADE] += 1
        (state, self.batches), self.next_state = self.next_state or (b"", 0), None
        if state:
            _load(iterator, state)
        self.latest = iterator
        return self._counted(iterator) if self._counts_batches else iterator

    def _counted(self, iterator: Any) -> Iterator[Any]:
        for batch in iterator:
            self.batches += iterator is self.latest
            yield batch

    def try_out(self, state: bytes) -> None:
        """Load a state into an iterator of its own, since a failure in the fit's would end that."""
        _load(self._class.__iter__(self.dataset), state)

    def values(self) -> list[np.ndarray]:
        return [one.numpy() for one in self.variables]

    def position(self) -> dict[str, Any]:
        return {"iterators": self.count, "variables": self.values()}

    def go_to(self, position: Mapping[str, Any], *, but: int = 0) -> bool:
        """Make all `but` some of the stored number of iterators; return False if that is past."""
        missing = position["iterators"] - but - self.count
        for number in range(missing):
            iterator = iter(self.dataset)
            if not number and tf_data.caches(self.dataset) and self.dataset.cardinality() != -1:
                for _ in iterator:  # a cache keeps what the first pass has drawn
                    pass
        for variable, value in zip(self.variables, position["variables"], strict=False):
            if tuple(variable.shape) == np.shape(value):
                variable.assign(value)
        return missing >= 0 or not tf_data.shuffles(self.dataset)


def _save(iterator: Any) -> bytes:
    tf = sys.modules["tensorflow"]
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=_IGNORE_EXTERNAL_STATE
    )
    return bytes(tf.io.serialize_tensor(state).numpy())


def _load(iterator: Any, state: bytes) -> None:
    tf = sys.modules["tensorflow"]
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource,
        serialized=tf.io.parse_tensor(state, tf.variant),
    )


class Pipeline:
    """The tf.data input of one fit."""

    def __init__(self, model: Any, fit: RunningFit, dataset: Any) -> None:
        keras, self._fit, self._feed = which_keras.package_of(model), fit, fit.feed
        self._is_keras_2 = which_keras.name_of(keras) == which_keras.KERAS_2
        # The other back ends read through a generator, which makes its iterator only when asked.
        self._is_direct = keras.backend.backend() == "tensorflow"
        self._data = WatchedDataset.of(dataset, counts_batches=not self._is_direct)
        self._first_count = self._data.count
        validation = fit.argument("val_x")
        self._validation = WatchedDataset.of(validation) if tf_data.is_dataset(validation) else None

    @classmethod
    def of(cls, model: Any, fit: RunningFit | None) -> "Pipeline | None":
        if fit is None or fit.feed is None or not tf_data.is_dataset(fit.argument("x")):
            return None
        own = vars(fit.feed)
        dataset = own.get("_distributed_dataset", own.get("_dataset"))
        dataset = getattr(fit.adapter, "_dataset", None) if dataset is None else dataset
        is_known = (
            "_adapter" in own or {"_steps_seen", "_num_batches", "_current_iterator"} <= own.keys()
        )
        return cls(model, fit, dataset) if is_known and tf_data.is_dataset(dataset) else None

    def release(self) -> None:
        for watched in filter(None, (self._data, self._validation)):
            watched.release()

    @functools.cached_property
    def _runs_python(self) -> bool:
        return tf_data.runs_python(self._data.dataset)

    @functools.cached_property
    def _why_not_saved(self) -> str | None:
        """Say why an iterator that is partly read cannot be saved whole, or return None."""
        dataset = self._data.dataset
        if (size := tf_data.buffered_bytes(dataset)) > LARGEST_ITERATOR:
            held = "all its data" if size == float("inf") else f"about {text.size(size)}"
            return f"its shuffle buffers and caches hold {held}, which is too much for a state file"
        return None

    def _goes_on_reading(self) -> bool:
        """Whether the next epoch reads from an iterator that has been made already."""
        if self._is_keras_2:
            return not self._fit.adapter.should_recreate_iterator()
        is_kept = self._feed.steps_per_epoch and self._feed._current_iterator is not None
        return bool(is_kept and (self._is_direct or self._feed._steps_seen))

    def position(self, *, with_iterator: bool) -> dict[str, Any]:
        """Note where it stands between two epochs. `inexact` says what this cannot bring back."""
        goes_on, data = self._goes_on_reading(), self._data
        found = data.position() | {"goes_on": goes_on, "iterator": b"", "inexact": None}
        found["validation"] = self._validation and self._validation.position()
        if not self._is_keras_2:
            found |= {"steps_seen": self._feed._steps_seen, "length": self._feed._num_batches}
        is_partly_read = goes_on and bool(self._is_keras_2 or self._feed._steps_seen)
        if data.count == self._first_count:
            found["inexact"] = "Keras reads it through another dataset, which cannot be followed"
        elif is_partly_read or not tf_data.shuffles_once_a_pass(data.dataset):
            found |= (
                self._saved(is_partly_read)
                if with_iterator
                else {
                    "inexact": "it repeats its data, and only a state file holds its place in that"
                }
            )
        if self._runs_python:
            found["inexact"] = "it runs Python code, whose own state cannot be stored"
        return found

    def _saved(self, is_partly_read: bool) -> dict[str, Any]:
        data, tf = self._data, sys.modules["tensorflow"]
        if is_partly_read and not (self._is_direct or data.batches == self._feed._steps_seen):
            return {"inexact": "Keras reads ahead of the training on this device"}
        if not is_partly_read and not (
            self._is_direct and getattr(self._feed, "_current_iterator", None)
        ):
            return {"inexact": "it repeats shuffled data within one pass"}
        if self._why_not_saved:
            return {"inexact": self._why_not_saved}
        try:
            # A prefetching thread may still be drawing, and the two must be of one moment.
            for _ in range(_TRIES):
                before, state, after = data.values(), _save(data.latest), data.values()
                if all(map(np.array_equal, before, after)):
                    break
        except (tf.errors.OpError, AttributeError) as error:
            return {"inexact": f"TensorFlow cannot save its iterator ({text.first_line(error)})"}
        found: dict[str, Any] = {"iterator": state, "variables": after}
        if is_partly_read and tf_data.draws_without_a_state(data.dataset):
            found["inexact"] = (
                "it calls tf.random, whose state cannot be stored; Keras's random layers have one"
            )
        return found

    def go_to_validation(self, position: Mapping[str, Any]) -> None:
        if self._validation and self._validation is not self._data and position["validation"]:
            self._validation.go_to(position["validation"])

    def go_to(self, position: Mapping[str, Any]) -> str | None:
        """Put it where it stood, and return why that is not exact, or None if it is."""
        data, feed, state = self._data, self._feed, position["iterator"]
        if data.count >= position["iterators"] > self._first_count:  # another logger has done so
            return None
        makes_one = self._is_keras_2 or position["goes_on"] or bool(state)
        is_in_time = data.go_to(position, but=makes_one)
        if not self._is_keras_2:
            feed._steps_seen, feed._num_batches = position["steps_seen"], position["length"]
        if state:
            try:
                data.try_out(state)
            except sys.modules["tensorflow"].errors.OpError as error:
                return f"its stored iterator does not fit ({text.first_line(error)})"
            vars(data.dataset)[_MADE] = position["iterators"] - 1
            data.next_state = state, position.get("steps_seen", 0)
        if makes_one and not self._is_keras_2:  # Keras 2 makes its own as the fit begins
            feed._current_iterator = iter(feed._get_iterator())
        if not (is_in_time or state):
            return "this dataset has been read since, which has moved its shuffling on"
        return position["inexact"] and str(position["inexact"])
