"""Frames as the elements of a `tf.data.Dataset`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trajstore._analysis import selection
from trajstore._base import dtypes, optional, text
from trajstore._base.types import EXTRA, WEIGHT, TensorSpec
from trajstore._history import checks
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError


def to_dataset(history: History, positions: Sequence[int], names: selection.Patterns) -> Any:
    tf = optional.load("tensorflow", "to_dataset")
    if not positions and not len(history):
        raise UsageError(f"{history.title}: there are no frames, so their tensors are unknown.")
    frames = [(frame.index, frame.info.id) for frame in history.frames(positions)]
    specs = _common_specs(tf, history, positions or [0], names)
    reader = history.reopened()  # the dataset outlives the `with` block

    def read(row: int) -> list[np.ndarray]:
        frame = reader.expected(*frames[row])
        slots = _slots(frame)
        return frame.reader.read([slots[name] for name in specs])

    flat = indexed(tf, len(frames), read, list(specs.values()))
    return flat.map(lambda *tensors: dict(zip(specs, tensors, strict=True)))


def indexed(tf: Any, count: int, read: Callable[[int], list[np.ndarray]], specs: list[Any]) -> Any:
    """Return a dataset whose element `i` is the tuple `read(i)`.

    Its iterator can be checkpointed, which that of a dataset made from a generator cannot.
    """

    def arrays(row: np.ndarray) -> list[np.ndarray]:
        # TensorFlow would pad fixed-width text.
        return [one.astype(object) if one.dtype.kind in "SU" else one for one in read(int(row))]

    def element(row: Any) -> tuple[Any, ...]:
        tensors = tf.numpy_function(arrays, [row], [spec.dtype for spec in specs], stateful=False)
        pairs = zip(tf.nest.flatten(tensors), specs, strict=True)
        return tuple(tf.ensure_shape(tensor, spec.shape) for tensor, spec in pairs)

    return tf.data.Dataset.range(count).map(tf.autograph.experimental.do_not_convert(element))


def _slots(frame: StoredFrame) -> dict[str, int]:
    return frame.of_role(EXTRA).slots | frame.slots


def _common_specs(
    tf: Any, history: History, positions: Sequence[int], patterns: selection.Patterns
) -> dict[str, Any]:
    """Return a `tf.TensorSpec` for each chosen tensor, with None for an axis whose size varies."""
    schemas: list[tuple[StoredFrame, dict[str, TensorSpec]]] = []
    for frame in history.frames(positions):
        tensors = frame.schema.tensors
        if not schemas or schemas[-1][0].schema.tensors is not tensors:
            schemas.append((frame, {name: tensors[slot] for name, slot in _slots(frame).items()}))
    every = {name: spec for _, specs in schemas for name, spec in specs.items()}
    if patterns is None:
        names = [name for name, spec in every.items() if spec.role == WEIGHT]
    else:
        wanted = checks.patterns(history.title, "names", patterns)
        names = selection.matching(history.title, wanted, list(every))
    if not names:
        raise UsageError(f"{history.title}: no tensors are chosen, of {text.listing(every)}.")
    common = {}
    for name in names:
        dtype, shape = _dtype(tf, history.title, every[name]), tf.TensorShape(every[name].shape)
        for frame, specs in schemas:
            if name not in specs or _dtype(tf, frame.title, specs[name]) != dtype:
                raise UsageError(
                    f"{frame.title} has no {name!r} of type {dtype.name}, as other frames do. "
                    "Choose `frames` or `names` that agree."
                )
            shape = shape.most_specific_compatible_shape(specs[name].shape)
        common[name] = tf.TensorSpec(shape, dtype)
    return common


def _dtype(tf: Any, title: str, spec: TensorSpec) -> Any:
    try:
        return (
            tf.as_dtype(dtypes.resolve(spec.dtype)) if dtypes.is_number(spec.dtype) else tf.string
        )
    except TypeError:
        raise UsageError(
            f"{title}: TensorFlow has no {spec.dtype}. Leave {spec.name!r} out of `names`."
        ) from None
