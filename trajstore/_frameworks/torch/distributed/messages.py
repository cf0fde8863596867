"""What ranks send each other: JSON with arrays in it, and errors."""

import json
from typing import Any

import zstandard

from trajstore import errors
from trajstore._base import text
from trajstore._frameworks import values

_ARRAY = "%array"


def pack(value: Any) -> bytes:
    found = json.dumps(value, default=lambda array: {_ARRAY: values.inline(array)})
    return zstandard.compress(found.encode(), 1)


def unpack(data: bytes) -> Any:
    def as_array(fields: dict[str, Any]) -> Any:
        return values.from_inline(fields[_ARRAY]) if _ARRAY in fields else fields

    return json.loads(zstandard.decompress(data), object_hook=as_array)


def of_error(error: BaseException, rank: int) -> dict[str, Any]:
    if (known := getattr(error, "_for_other_ranks", None)) is not None:
        return dict(known)
    ours = [one.__name__ for one in type(error).__mro__ if one.__module__ == errors.__name__]
    said = str(error) if ours else text.first_line(error)
    kind = "StorageError" if isinstance(error, OSError) else "TrajstoreError"
    return {"error": ours[0] if ours else kind, "said": said, "rank": rank}


def as_error(title: str, message: dict[str, Any]) -> errors.TrajstoreError:
    said = message["said"].removeprefix(f"{title}: ")
    error: Any = getattr(errors, message["error"])(f"{title}: on rank {message['rank']}: {said}")
    error._for_other_ranks = message
    return error


def values_of(title: str, replies: list[dict[str, Any]]) -> list[Any]:
    """Return the value in each rank's reply, or raise the error of the first rank that has one."""
    for reply in replies:
        if "error" in reply:
            raise as_error(title, reply)
    return [one["value"] for one in replies]
