"""An archive's groups, and which branched from which."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trajstore._base import text
from trajstore._base.fields import Parent
from trajstore._formats.protocol import ArchiveReader
from trajstore._history import attachments, earlier_runs
from trajstore.errors import NotFoundError


@dataclass(frozen=True)
class GroupInfo:
    """A summary of one group of an archive.

    Attributes:
        name: The group's name, or None for the unnamed group.
        frames: The number of frames.
        parent: The group and label of the frame that it branched from, or None.
        metadata: The group's own metadata.

    Example:
        print(trajstore.groups("sweep.tar")["fold1"].frames)
    """

    name: str | None
    frames: int
    parent: tuple[str | None, str] | None
    metadata: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)


class Groups(Mapping[str | None, GroupInfo]):
    """Maps each group's name to its `GroupInfo`. Prints as a tree of branches.

    The unnamed group has the key None.

    Example:
        print(list(trajstore.groups("sweep.tar")))
    """

    def __init__(self, archive: ArchiveReader) -> None:
        self._name = archive.name
        self._groups = {name: _info(archive, name) for name in archive.group_names()}

    def __getitem__(self, name: str | None) -> GroupInfo:
        if name not in self._groups:
            raise NotFoundError(f"{self._name}: no group {name!r}. Groups: {text.listing(self)}.")
        return self._groups[name]

    def __iter__(self) -> Iterator[str | None]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        lines, shown, branches = [], set(), defaultdict(list)
        for one in self.values():
            if one.parent:
                branches[one.parent[0]].append(one)
        for root in sorted(
            self.values(), key=lambda one: bool(one.parent and one.parent[0] in self)
        ):
            waiting = [(root, 0)]
            while waiting:
                group, depth = waiting.pop()
                if group.name not in shown:
                    shown.add(group.name)
                    lines.append("  " * depth + _line(group))
                    waiting += [(branch, depth + 1) for branch in reversed(branches[group.name])]
        return "\n".join(lines) or "no groups"


def _line(group: GroupInfo) -> str:
    name = "(unnamed)" if group.name is None else text.printable(group.name)
    start = f", from frame {group.parent[1]!r}" if group.parent else ""
    return f"{name}: {text.plural(group.frames, 'frame')}{start}"


def group_of(archive: ArchiveReader, parent: Parent) -> str | None:
    """Return the name of the group with a branch's parent, whose run may have been set aside."""

    def has_it(name: str | None) -> bool:
        group = archive.group(name)
        return (at := group.labelled(parent.label)) is not None and group.info(at).id == parent.id

    if has_it(parent.group):
        return parent.group
    former = earlier_runs.former_name(parent.group)
    related = [former, *earlier_runs.of_group(former, archive.group_names())]
    return next(filter(has_it, related), parent.group)


def _info(archive: ArchiveReader, name: str | None) -> GroupInfo:
    group = archive.group(name)
    parent = group.info(0).fields.parent if len(group) else None
    start = (group_of(archive, parent), parent.label) if parent and parent.is_branch else None
    return GroupInfo(name, len(group), start, attachments.metadata_of_group(archive, name))
