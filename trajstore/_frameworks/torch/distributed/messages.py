"""What ranks send each other: JSON with arrays in it, and errors."""

import json
from typing import Any

import numpy as np
import zstandard

from trajstore import errors
from trajstore._base import dtypes, text

_ARRAY = "%array"
_LENGTH_BYTES = 8


def pack(value: Any) -> bytes:
    """Return the JSON's length, the compressed JSON, and then the bytes of its arrays."""
    blocks: list[np.ndarray] = []

    def describe(array: np.ndarray) -> dict[str, Any]:
        dtype = dtypes.name_of(array)
        blocks.append(dtypes.to_bytes(np.ascontiguousarray(array), dtype))
        return {_ARRAY: [dtype, array.shape, blocks[-1].size]}

    head = zstandard.compress(json.dumps(value, default=describe).encode(), 1)
    return b"".join([len(head).to_bytes(_LENGTH_BYTES, "little"), head, *(b.data for b in blocks)])


def unpack(data: bytes) -> Any:
    offset = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")

    def as_array(fields: dict[str, Any]) -> Any:
        nonlocal offset
        if _ARRAY not in fields:
            return fields
        dtype, shape, size = fields[_ARRAY]
        block, offset = np.frombuffer(data, np.uint8, size, offset).copy(), offset + size
        return dtypes.from_bytes(block, dtype, tuple(shape))

    return json.loads(zstandard.decompress(data[_LENGTH_BYTES:offset]), object_hook=as_array)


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
