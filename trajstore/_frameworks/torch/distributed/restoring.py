"""Restoring on every rank at once: the same frame, and the same outcome."""

from collections.abc import Callable
from typing import Any

from trajstore._frameworks.torch.distributed.rank_groups import RankGroup
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError


def together(
    ranks: RankGroup,
    history: History,
    choose: Callable[[], StoredFrame],
    restore: Callable[[StoredFrame, Callable[[], None]], Any],
) -> Any:
    """Restore on every rank the frame that rank 0 chooses.

    One rank must choose, since a live run may show more frames to one rank than to another.
    """
    chosen: list[StoredFrame] = []

    def describe() -> tuple[int, str, bool]:
        chosen.append(frame := choose())
        return frame.index, frame.info.id, frame.origin is history

    position, wanted, is_here = ranks.run("restore", describe)
    with ranks.together("restore") as agree:
        if ranks.rank and is_here and position >= len(history):
            history.refresh()
        frame = chosen[0] if chosen else history.frame(position) if is_here else choose()
        if frame.info.id != wanted and frame.archive_id:
            raise UsageError(f"{frame.title} is not the frame that rank 0 restores.")
        return restore(frame, agree)
