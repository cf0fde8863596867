"""Refusing a mean of LoRA runs that would not be the mean of what they compute."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from trajstore._analysis import pairing, peft_layers, selection
from trajstore._history.keras_names import FACTORS
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError

_LARGEST_ERROR = 0.1  # as a share of the mean update
_LAYERS, _SIDE = 8, 128  # how many layers are checked, and how many rows and columns of each


def check(title: str, frames: Sequence[StoredFrame], shares: np.ndarray, last: StoredFrame) -> None:
    """Raise if the product of the factors' means is far from the mean of their products.

    Runs with different seeds have unrelated factors, which mostly cancel in a mean.
    """
    if len({(one.archive_id, one.origin.title) for one in frames}) == 1:
        return
    pairs = list(_factor_names(last))
    pairs = [pairs[at] for at in selection.evenly(len(pairs), _LAYERS)] if pairs else []
    wrong = size = 0.0
    for names in pairs:
        with contextlib.suppress(KeyError, ValueError):  # `average` reports what does not fit
            parts = [_corner(frame, last, names) for frame in frames]
            shared = list(zip(shares.tolist(), parts, strict=True))
            true = sum(share * scale * (left @ right) for share, (left, right, scale) in shared)
            left, right = (sum(share * one[side] for share, one in shared) for side in (0, 1))
            found = _corner(last, last, names)[2] * np.matmul(left, right)
            wrong += float(np.square(found - true).sum())
            size += float(np.square(true).sum())
    if size and (error := (wrong / size) ** 0.5) > _LARGEST_ERROR:
        raise UsageError(
            f"{title}: these runs have different LoRA factors, such as {pairs[0][0]!r}. Averaging "
            f"A and B apart would be {error:.0%} off from the mean of their updates. Merge each "
            "adapter into its model and average those, or use PEFT's `add_weighted_adapter` with "
            'combination_type="cat".'
        )


def _factor_names(frame: StoredFrame) -> Iterator[tuple[str, str]]:
    """Yield the names of each update's left and right factor."""
    for name in frame:
        pairs = [(name.removesuffix(a) + b) for a, b in FACTORS.values() if name.endswith(a)]
        if pairs and pairs[0] in frame:
            yield name, pairs[0]
        for kind in ("lora_", "lora_embedding_"):
            if (left := name.replace(f"{kind}A", f"{kind}B")) != name and left in frame:
                yield left, name


def _corner(
    frame: StoredFrame, last: StoredFrame, names: tuple[str, str]
) -> tuple[np.ndarray, np.ndarray, float]:
    """Read the parts of two factors that give a corner of their product, with its scale."""
    own = {ours.name: theirs.name for ours, theirs in pairing.pair(last, frame)}
    left, right = frame.read([own[name] for name in names])
    right = right.reshape(len(right), -1)
    layers = (one for one in peft_layers.adapted_layers(frame) if one.factor("A") == own[names[1]])
    scale = next((one.scale(len(right)) for one in layers), 1.0)
    rows = left.reshape(-1, len(right))[:_SIDE]
    return rows.astype(np.float64), right[:, :_SIDE].astype(np.float64), scale
