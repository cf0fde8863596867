"""What was logged between a run's frames, as the doctor's checks take it."""

import itertools
from collections.abc import Iterator, Sequence

from trajstore._history import logs
from trajstore._history.history import History
from trajstore._history.logs import Logged


class Between:
    def __init__(self) -> None:
        # By a frame's id. `before` may end in the frame's own moment, with a better loss.
        self.before: dict[str, list[Logged]] = {}
        self.after_the_last: dict[str, list[Logged]] = {}

    def read(self, history: History, *, are_means: bool) -> None:
        moments = logs.of_group(history.group) if history.group.log_count() else []
        by_batch = {one.fit for one in moments if one.info and one.info.fields.samples}
        waiting: list[Logged] = []
        last = None
        for one in _with_own_losses(moments, by_batch if are_means else set()):
            waiting.append(one)
            if one.info and one.has_values:
                has_own_loss = are_means and one.fit in by_batch and len(waiting) > 1
                own = waiting if has_own_loss else waiting[:-1]
                self.before[one.info.id] = [other for other in own if other.fit == one.fit]
                waiting, last = [], one.info.id
        self.after_the_last = {last: waiting} if last else {}


def _with_own_losses(moments: Sequence[Logged], fits: set[int | None]) -> Iterator[Logged]:
    """Undo Keras's running mean over each epoch of some fits, taking the batches as equal."""
    for (fit, epoch), same in itertools.groupby(moments, lambda one: (one.fit, one.epoch)):
        first: int | None = None
        count, total = 0, 0.0
        for one in same:
            if (
                fit not in fits
                or epoch is None
                or one.progress is None
                or "loss" not in one.metrics
            ):
                yield one
                continue
            first = one.progress if first is None else first
            if (now := one.progress - first + 1) > count:
                own = (now * one.metrics["loss"] - total) / (now - count)
                count, total = now, now * one.metrics["loss"]
                yield one._replace(metrics={**one.metrics, "loss": own})
            else:
                yield one._replace(metrics={k: v for k, v in one.metrics.items() if k != "loss"})


def when(moment: Logged, *, is_after: bool) -> str:
    """Say when something was logged, in words that begin with a space; nothing for a frame."""
    if moment.has_values:
        return ""
    side = "after" if is_after else "before"
    return f" {side} this frame" + ("" if moment.step is None else f" (at step {moment.step:,})")
