"""Bounds on what an archive may claim. Writers keep them too, so all that is written reads back."""

PAGE_BYTES = 32 << 20
ROW_BYTES = 64 << 10
METADATA_BYTES = 4 << 20
GROUP_NAME = 1024
TENSORS = 100_000
RANK = 32
NESTING = 64
CHUNK_BYTES = 16 << 20
KEYFRAME_INTERVAL, USUAL_KEYFRAME_INTERVAL = 1024, 32
CHAIN = 2 * KEYFRAME_INTERVAL
# A frame's values take at most this many times the size of the file that holds it.
EXPANSION = 1024
# And a page's payload at most this many times its stored size.
PAGE_EXPANSION = 256


def too_deep(value: object, room: int = NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return room == 0 or any(too_deep(child, room - 1) for child in children)
