"""A loop's own state in a frame, and finding the frame to go on from."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trajstore._adapters.registry import to_array
from trajstore._base import text, torch_values
from trajstore._base.nesting import LOOP
from trajstore._history import checks, trials
from trajstore._history.history import History, overview
from trajstore._history.state_files.reading import StateFiles
from trajstore._history.stored import StoredFrame
from trajstore._history.trees import Builder
from trajstore._recording import runs, values
from trajstore._storage import locations
from trajstore.errors import MissingFileError


@dataclass(frozen=True)
class Resumed:
    """What a session needs of the frame that its loop was restored from."""

    frame: str  # its id
    origin: int  # the count at which the loop began
    ranks: list[str | None]  # each one's own state, as `to_text` gives it

    def of_rank(self, title: str, rank: int, size: int) -> dict[str, Any] | None:
        own = self.ranks[rank] if rank < len(self.ranks) else None
        if own is None or size != len(self.ranks):
            stored = sum(one is not None for one in self.ranks)
            text.warn(
                f"{title}: the random state is of {text.plural(stored, 'rank')}, and this run has "
                f"{size}, so it will not end bit for bit like an unbroken one."
            )
        return from_text(own) if own is not None and size == len(self.ranks) else None

    def of_any_rank(self) -> dict[str, Any] | None:
        """For what is alike on all, such as whether training was stopped early."""
        return from_text(self.ranks[0]) if self.ranks and self.ranks[0] else None


def to_text(value: Any) -> str:
    return json.dumps(values.encode(value, None, to_array))


def from_text(stored: str) -> Any:
    return values.decode(json.loads(stored), {}, torch_values.to_torch)


def loop_of(frame: StoredFrame) -> str | None:
    """The kind of loop whose state it has."""
    builder = Builder(frame)
    return (
        dict(builder.settings(LOOP)["value"]["dict"])["loop"] if builder.is_packed(LOOP) else None
    )


def of_loop(
    frame: StoredFrame, loop: str, prepare: Callable[[Builder], None] | None = None
) -> tuple[Any, Resumed] | None:
    """That kind of loop's state, and the session's. `prepare` may give the builder stand-ins."""
    if loop_of(frame) != loop:
        return None
    builder = Builder(frame)
    if prepare:
        prepare(builder)
    else:
        builder.read(builder.slots.values())
    state = builder.value(LOOP)
    return state, Resumed(frame.info.id, state.pop("origin"), state.pop("ranks"))


def is_trained(label: str) -> bool:
    """Training goes on from its last step, not from weights that were swapped in after it."""
    return ".end" not in label


def latest(history: History) -> StoredFrame | None:
    """Return the last run's newest frame that has state, in the archive or beside it."""
    files, infos = StateFiles(history), history.group.infos()
    if (lost := files.read_lost()) is not None and is_trained(lost.label):
        return lost
    for position in reversed(range(runs.start_of_last(infos), len(infos))):
        info = infos[position]
        if is_trained(info.label):
            if info.has_state:
                return history.frame(position, info)
            if (found := files.read(info.id)) is not None:
                return found
    return None


@contextlib.contextmanager
def opened(archive: str | os.PathLike[str], group: Any) -> Iterator[History | None]:
    """None if there is no such archive or group yet."""
    name, group = checks.file_name(archive), trials.group_name(group)
    checks.group_name(name, group)
    try:
        groups, _ = overview(name)
    except MissingFileError:
        groups = []
    if not groups or (group is not None and group not in groups):
        yield None
        return
    with contextlib.closing(History.open(locations.locate(name), name, group)) as history:
        yield history
