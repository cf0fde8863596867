"""How far training has come in a group, over all its fits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trajstore._base.types import FrameInfo
from trajstore._formats.protocol import Group


@dataclass
class Counts:
    epochs: int = 0
    batches: int = 0
    fits: int = 0
    # Kept by fits that can be resumed: how many have ended, and the last that was stopped early.
    finished: int = 0
    stopped: int = 0


def counts_at(info: FrameInfo, unit: str = "epochs") -> Counts:
    counts = Counts()
    if isinstance(logged := info.fields.get("counts"), dict):
        _raise_to(counts, logged)
    # A frame that was appended or imported has only its label to go by.
    elif info.label.isascii() and info.label.isdigit() and len(info.label) < 19:
        _raise_to(counts, {unit: int(info.label)})
    return counts


def stored_counts(group: Group, unit: str) -> Counts:
    """From the last frame that has counts, and from what was noted between frames."""
    counts = Counts()
    _raise_to(counts, group.progress())
    for position in reversed(range(len(group))):
        info = group.info(position)
        _raise_to(counts, vars(counts_at(info, unit)))
        if "counts" in info.fields and group.keeps_order:
            break
    return counts


def _raise_to(counts: Counts, others: Mapping[str, Any]) -> None:
    for name, value in vars(counts).items():
        if isinstance(other := others.get(name), int):
            setattr(counts, name, max(value, other))
