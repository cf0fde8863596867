"""The hyperparameters of several runs, and which of them differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trajstore._history import attachments
from trajstore._history.history import History


def of_runs(histories: Sequence[History]) -> list[dict[str, Any]]:
    """Return each run's metadata over its archive's, with nested names joined by dots."""
    found = []
    for history in histories:
        own = attachments.metadata_of_archive(history.archive) | attachments.metadata_of_group(
            history.archive, history.group_name
        )
        flat: dict[str, Any] = {}
        for name, value in _flattened(own):
            while name in flat:  # as for {"a.b": 1, "a": {"b": 2}}
                name += "'"
            flat[name] = value
        found.append(flat)
    return found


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
