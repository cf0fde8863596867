"""How far training has come in a group, over all its fits."""

from trajstore._base.fields import Counts
from trajstore._base.types import FrameInfo
from trajstore._history.history import History


def counts_at(info: FrameInfo, unit: str = "epochs") -> Counts:
    # A frame that was appended or imported has only its label to go by.
    numbered = info.label.isascii() and info.label.isdigit() and len(info.label) < 19
    return Counts().at_least(info.fields.counts or Counts(**{unit: int(numbered and info.label)}))


def is_after_training(info: FrameInfo) -> bool:
    """Whether a trainer had taken any step by this frame, unlike at the start of a run."""
    return info.fields.epoch is not None or bool(info.fields.step)


def stored_counts(history: History, unit: str = "epochs") -> Counts:
    """Return the counts of the last frame that has any, or those noted since if higher."""
    group = history.group
    counts = Counts().at_least(group.progress())
    for info in map(group.info, reversed(range(len(group)))):
        counts = counts.at_least(counts_at(info, unit))
        if info.fields.counts and history.archive.features.is_packed:
            break
    return counts
