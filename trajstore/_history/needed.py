"""The frames that a history cannot do without, whatever rule thins it."""

from collections.abc import Collection, Iterable, Sequence

from trajstore._base.types import FrameInfo, FrameKind
from trajstore._formats.protocol import GroupReader


def branch_parents(groups: Iterable[GroupReader]) -> set[str]:
    """Return the ids of the frames that these groups branch from."""
    parents = (group.info(0).fields.parent for group in groups if len(group))
    return {parent.id for parent in parents if parent}


def needed(
    group: GroupReader,
    infos: Sequence[FrameInfo],
    chosen: Collection[int],
    branched_from: Collection[str],
    with_state: Collection[str],
) -> dict[int, str]:
    """Return the positions that must be kept besides `chosen`, in order, each with the reason.

    `infos` are all of the group's. `branched_from` and `with_state` hold the ids of frames.
    """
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
            *[at for at, info in enumerate(infos) if info.has_state][-1:],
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
