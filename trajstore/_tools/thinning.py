"""Which frames a thinned copy has: those that its rules choose, and those that it cannot lack."""

from collections.abc import Collection, Iterable

import numpy as np

from trajstore._analysis import metrics
from trajstore._base.types import FrameKind
from trajstore._history.history import History
from trajstore.trajectory.frames import Frames, view_of


def select(run: Frames, rules: dict[str, int], metric: str, mode: str) -> list[int]:
    everything = range(len(run))
    if not rules or not everything:
        return list(everything)
    chosen: set[int] = set()
    if "every" in rules:
        chosen.update(everything[:: rules["every"]])
    if "last" in rules:
        chosen.update(everything[-rules["last"] :])
    if "best" in rules:
        chosen.update(
            metrics.ranking(view_of(run).history.title, view_of(run).infos(), metric, mode)[
                : rules["best"]
            ]
        )
    if "log_spaced" in rules:
        chosen.update(_log_spaced(len(run), rules["log_spaced"]))
    return sorted(chosen)


def _log_spaced(length: int, count: int) -> list[int]:
    """Return `count` positions from first to last, with gaps that grow by a steady factor."""
    count = min(count, length)
    if count == 1:
        return [length - 1]
    ideal = np.rint(np.geomspace(1, length, count)).astype(int) - 1
    steps = np.arange(count)
    return list((np.maximum.accumulate(np.maximum(ideal - steps, 0)) + steps).tolist())


def branch_parents(archive: History, groups: Iterable[str | None]) -> set[str]:
    """Return the ids of the frames that these groups of an archive branch from."""
    readers = (archive.archive.group(group) for group in groups)
    parents = (reader.info(0).fields.parent for reader in readers if len(reader))
    return {parent.id for parent in parents if parent}


def needed(
    history: History,
    chosen: Collection[int],
    branched_from: Collection[str],
    with_state: Collection[str],
) -> dict[int, str]:
    """Return the positions that must be kept besides `chosen`, in order, each with the reason.

    `branched_from` and `with_state` hold the ids of frames.
    """
    group, infos = history.group, history.group.infos()
    if not infos:
        return {}
    ends, last_epochs = {}, {}
    for at, info in enumerate(infos):
        if (fit := info.fields.resumable) is not None:
            ends[fit] = at
            if info.kind is not FrameKind.END:
                last_epochs[fit] = at
    reasons = {
        "final": [len(infos) - 1, group.newest()],
        "tagged": list(group.tags().values()),
        "a branch's parent": [at for at, info in enumerate(infos) if info.id in branched_from],
        # Only a branch's first frame says where it came from.
        "a branch's start": [0] if infos[0].fields.parent else [],
        "for resuming": [
            *ends.values(),
            *last_epochs.values(),
            *(at for at, info in enumerate(infos) if info.id in with_state),
        ],
    }
    found = {at: why for why, positions in reversed(reasons.items()) for at in positions}
    by_id, waiting = {info.id: at for at, info in enumerate(infos)}, [*chosen, *found]
    for at in waiting:
        parent = infos[at].fields.parent
        if parent and parent.id in by_id and by_id[parent.id] not in found:
            found[by_id[parent.id]] = "a jump's parent"
            waiting.append(by_id[parent.id])
    return {at: found[at] for at in sorted(found.keys() - set(chosen))}
