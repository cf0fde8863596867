"""Frames as tables for a notebook. No values are decoded."""

import math
from collections.abc import Sequence

from trajstore._base import text
from trajstore._base.types import FrameInfo
from trajstore._history.stored import StoredFrame

ENDS = 5
_MOST_TENSORS = 60


def frames_html(title: str, count: int, ends: Sequence[tuple[int, FrameInfo]]) -> str:
    """Return a table of `count` frames that shows only `ends`, the first and last few."""
    metrics = list(dict.fromkeys(name for _, info in ends for name in info.metrics))
    rows = [
        [str(position), info.label]
        + [f"{info.metrics[name]:.4g}" if name in info.metrics else "" for name in metrics]
        for position, info in ends
    ]
    if count > len(rows):
        rows.insert(ENDS, ["…"] * (2 + len(metrics)))
    return text.html_table(
        f"{title}: {text.plural(count, 'frame')}",
        (
            "#",
            "label",
            *(f"metrics/{name}" if name in ("#", "label") else name for name in metrics),
        ),
        rows,
    )


def frame_html(frame: StoredFrame) -> str:
    title, info, every = frame.title, frame.info, frame.specs()
    values = sum(math.prod(spec.shape) for spec in every if spec.alias_of is None)
    facts = [text.plural(values, "value"), *(f"{k} {v:.4g}" for k, v in info.metrics.items())]
    rows = [[spec.name, spec.dtype, text.shape(spec.shape)] for spec in every[:_MOST_TENSORS]]
    if len(every) > len(rows):
        rows.append([f"… and {len(every) - len(rows):,} more", "", ""])
    return text.html_table(f"{title}: {', '.join(facts)}", ("tensor", "dtype", "shape"), rows)
