"""Checking and copying what a caller attaches to a frame, before any of it is queued."""

import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.ma  # now: NumPy would import it inside the first append, where a signal may come

from trajstore import _secrets
from trajstore._base import limits, memory_use, sizes, text
from trajstore._base.containers import SEQUENCES, map_leaves
from trajstore._history import earlier_runs
from trajstore.errors import UsageError, UsageTypeError

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def whole_number(title: str, name: str, value: Any, least: int, most: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise UsageTypeError(f"{title}: expected a whole number for `{name}`, found {value!r}.")
    if not least <= value <= most:
        span = f"at least {least}" if value < least else f"at most {most}"
        raise UsageError(f"{title}: `{name}` must be {span}, found {value}.")
    return int(value)


def max_memory(title: str, value: Any) -> int:
    if (size := sizes.parse(title, "max_memory", value)) < memory_use.LEAST:
        raise UsageError(
            f"{title}: `max_memory` must be at least {text.size(memory_use.LEAST)}, "
            f"found {value!r}."
        )
    return size


def count(title: str, name: str, value: Any) -> int:
    """Check an epoch or a step, which a framework may hold in a tensor, and return it as an int."""
    if getattr(value, "shape", None) == () and not isinstance(value, np.generic):
        value = value.item() if hasattr(value, "item") else np.asarray(value).item()
        value = int(value) if isinstance(value, float) and value.is_integer() else value
    return whole_number(title, name, value, 0)


def unmasked(value: Any) -> Any:
    """Replace each masked number with NaN. NumPy would give 0, or whatever lies under the mask."""
    return map_leaves(_unmasked_array, value, SEQUENCES)


def _unmasked_array(value: Any) -> Any:
    if not isinstance(value, np.ma.MaskedArray):
        return value
    if not np.ma.is_masked(value):
        return value.data
    # As objects, so that the integers beside it stay exact.
    return np.where(value.mask, np.nan, value.data.astype(object))


def metrics(title: str, given: Mapping[str, Any] | None) -> dict[str, float]:
    checked = {}
    for name, value in _mapping(title, "metrics", given).items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes | complex):
                raise TypeError
            if any(one.is_partial() for one in getattr(value, "placements", ())):
                text.warn(
                    f"{title}: the metric {name!r} is a DTensor that is not reduced, "
                    "so one rank's part is stored. Pass its `full_tensor()`."
                )
            number = unmasked(value)
            checked[name] = float(number.item() if hasattr(number, "item") else number)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise UsageTypeError(
                f"{title}: a metric is a name and one number, found {name!r}: {text.brief(value)}. "
                "Pass arrays as `extras`, and anything else as `metadata`."
            ) from None
    return checked


def metadata(title: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not _mapping(title, "metadata", given):
        return {}
    try:
        encoded = json.dumps(given, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageTypeError(f"{title}: `metadata` must be JSON: {error}.") from None
    copied: dict[str, Any] = json.loads(encoded)
    if len(encoded) > limits.METADATA_BYTES or limits.too_deep(copied):
        raise UsageError(
            f"{title}: `metadata` may take {limits.METADATA_BYTES:,} bytes and nest "
            f"{limits.NESTING} deep; this has {len(encoded):,} bytes. Pass arrays as `extras`."
        )
    return _secrets.masked(copied)


def fits_in_row(title: str, what: str, value: Any) -> None:
    # The rest of a row is small and fixed, and has the spare kilobyte.
    size, most = len(json.dumps(value)), limits.ROW_BYTES - 1024
    if size > most:
        raise UsageError(
            f"{title}: {what} may take {most:,} bytes as JSON, found {size:,}. "
            "Pass long text as `metadata`, and many numbers as `extras`."
        )


def _mapping(title: str, name: str, given: Any) -> Mapping[Any, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageTypeError(f"{title}: expected a dict for `{name}`, found {text.brief(given)}.")
    return given or {}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.type is not np.longdouble:
        return (value if value.dtype.names else unmasked(value)).tolist()
    raise TypeError(f"found an object of type {type(value).__name__}")


def flag(title: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageTypeError(
            f"{title}: expected True or False for `{name}`, found {text.brief(value)}."
        )
    return bool(value)


def group_name(title: str, group: Any) -> None:
    if group is not None and not isinstance(group, str):
        raise UsageTypeError(f"{title}: a group's name is a str, found {group!r}.")
    if group and len(earlier_runs.former_name(group) or "") > limits.GROUP_NAME:
        raise UsageError(
            f"{title}: a group's name has at most {limits.GROUP_NAME} characters, "
            f"found {len(group):,}."
        )


def tolerance(title: str, value: Any, name: str = "tolerance") -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float | np.floating):
        raise UsageTypeError(f"{title}: expected a number for `{name}`, found {value!r}.")
    if not 0 <= value < 1:
        raise UsageError(
            f"{title}: `{name}` is a fraction of each tensor's RMS, such as 1e-3; found {value}."
        )
    return float(value) or None


def patterns(title: str, name: str, given: Any) -> list[str]:
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(one, str) for one in found):
        raise UsageTypeError(f"{title}: `{name}` takes patterns such as 'head/*', found {given!r}.")
    return found


def keyframe_interval(title: str, value: Any) -> int | None:
    if value is None:
        return None
    return whole_number(title, "keyframe_interval", value, 1, limits.KEYFRAME_INTERVAL)


def timeout(title: str, value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise UsageTypeError(
            f"{title}: `timeout` is a number of seconds, found {text.brief(value)}."
        )
    if value is not None and not float(value) >= 0:
        raise UsageError(f"{title}: `timeout` must be 0 or more, or None; found {value!r}.")
    return None if value is None else float(value)


def float_type(title: str, value: Any) -> str | None:
    """Return the name of a `dtype` option, which may be text or any framework's type."""
    if value is None:
        return None
    name = getattr(value, "name", None) or getattr(value, "__name__", None) or str(value)
    name = name.strip().lower().removeprefix("torch.")
    if (name := _SHORT_NAMES.get(name, name)) not in _SHORT_NAMES.values():
        raise UsageError(
            f"{title}: `dtype` must be 'bfloat16', 'float16' or 'float32', "
            f"found {text.brief(value)}."
        )
    return str(name)
