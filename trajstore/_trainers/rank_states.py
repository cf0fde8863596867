"""Collecting each rank's own state on rank 0, and giving each its large values back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trajstore._base.types import checksum
from trajstore._frameworks import loop_states, packed_values, values
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch import torch_values
from trajstore._frameworks.torch.distributed import digests
from trajstore._frameworks.torch.distributed.ranks import Ranks


class Collected(NamedTuple):
    texts: list[str | None]  # each rank's small state, on rank 0
    large: list[packed_values.Arrays | None]  # each rank's values that are not rank 0's, likewise
    differing: list[str]  # the keys of those, on every rank


def collect(ranks: Ranks, topic: str, own: Any, large: Mapping[str, Any] | None) -> Collected:
    """Gather every rank's state. Of its `large` values, a rank sends only those unlike rank 0's.

    `large` is None on all ranks or on none.
    """
    text = loop_states.to_text(own)
    if large is None:
        return Collected(ranks.gather(topic, text), [], [])
    own_digests = {key: _digest(value) for key, value in large.items()}
    said: list[tuple[str | None, dict[str, int]]] = [
        one or (None, {}) for one in ranks.gather(topic, (text, own_digests))
    ]
    to_send = [[key for key in each if each[key] != own_digests.get(key)] for _, each in said]
    # Also a value that is large on rank 0 alone.
    of_some = [key for key in own_digests if any(key not in each for _, each in said)]
    to_send, of_some = ranks.share(f"{topic} differs", (to_send, of_some)) or ([], [])
    arrays = []
    if any(to_send):
        mine = {key: large[key] for key in to_send[ranks.rank]}
        arrays = ranks.gather(
            f"{topic} large", packed_values.pack(mine, to_array) if mine else None
        )
    differing = sorted({*of_some, *(key for keys in to_send for key in keys)})
    return Collected([text for text, _ in said], arrays, differing)


def _digest(value: Any) -> int:
    def describe(tensor: Any, place: str) -> Any:
        return str(tensor.dtype), tuple(tensor.shape), digests.digest(tensor)

    return checksum(repr(values.encode(value, describe)).encode())


def large_values(state: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """Read the large values that a rank had its own of, from a loop's stored state."""
    stored = state.get(loop_states.LARGE_VALUES)
    if not stored or stored[rank] is None:
        return {}
    arrays = {name: unread.read() for name, unread in stored[rank].items()}
    return dict(packed_values.unpack(arrays, torch_values.to_torch))
