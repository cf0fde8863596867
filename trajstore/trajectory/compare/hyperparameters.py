"""The hyperparameters of several runs, and which of them differ."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trajstore._history import attachments
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore.errors import DamageError


def of_run(history: History, frame: StoredFrame | None) -> dict[str, Any]:
    """Return a run's metadata over its archive's, with nested names joined by dots.

    Where a value has changed during the run, it is the one that `frame` was trained with.
    """
    own = attachments.metadata_of_archive(history.archive) | attachments.metadata_of_group(
        history.archive, history.group_name
    )
    if frame is not None and frame.info.fields.fit is not None:
        with contextlib.suppress(DamageError):
            known = {*own, attachments.CHANGED}
            own = _updated(own, {k: v for k, v in frame.metadata.items() if k in known})
    flat: dict[str, Any] = {}
    for name, value in _flattened(own):
        while name in flat:  # as for {"a.b": 1, "a": {"b": 2}}
            name += "'"
        flat[name] = value
    return flat


def _updated(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: _updated(old.get(name), value) for name, value in new.items()}


def _flattened(values: Mapping[str, Any], start: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{start}{name}.")
        else:
            yield start + name, value


def differing(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for one in runs for name in one)
    return [
        name
        for name in names
        if len({_alike(one[name]) if name in one else () for one in runs}) > 1
    ]


def _alike(value: Any) -> Any:
    """Return a key for comparing values, under which 1 equals 1.0 and NaN equals NaN.

    True does not equal 1.
    """
    if isinstance(value, dict):
        return frozenset((name, _alike(one)) for name, one in value.items())
    if isinstance(value, list):
        return ("list", *map(_alike, value))
    is_odd = isinstance(value, bool) or (isinstance(value, float) and math.isnan(value))
    return (repr(value),) if is_odd else value
