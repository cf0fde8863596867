"""What an archive holds at one moment: its groups' frames, their stretches, and what must stay."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from trajstore._base.types import FrameInfo
from trajstore._formats import checked
from trajstore._formats.stretches.writing import StretchedGroupWriter
from trajstore._history import needed
from trajstore._history.quota.rules import Rules

_FIXED_BYTES = 32 << 10  # that even a stretch of tiny frames may take


@dataclass(eq=False)
class Run:
    """One group. Its frames go by their serials."""

    writer: StretchedGroupWriter
    rules: Rules
    frames: dict[int, FrameInfo]
    exact: set[int]  # these stay as exact as they were stored
    staying: set[int]  # these, and the exact ones, are never dropped
    fixed: set[int]  # their stretches are left alone: ranks or state files point into them
    # The size and the frames of each stretch by its name, in the order of their first frames.
    files: dict[str, tuple[int, dict[int, FrameInfo]]] = field(default_factory=dict)

    @property
    def stretches(self) -> list["Stretch"]:
        # Made anew each time, since a cycle would keep deleted files open, and their room taken.
        return [Stretch(self, name, *file) for name, file in self.files.items()]

    @property
    def size(self) -> int:
        return sum(one.size for one in self.stretches)


@dataclass(eq=False)
class Stretch:
    run: Run
    name: str
    size: int
    frames: dict[int, FrameInfo]

    @property
    def is_fixed(self) -> bool:
        return not self.run.fixed.isdisjoint(self.frames)

    @property
    def is_lossy(self) -> bool:
        """Whether coding its frames anew would make them larger or less exact."""
        return any(info.tolerance and not info.location.has_parts for info in self.frames.values())

    @property
    def may_fade(self) -> list[int]:
        """The frames that may become coarser. One with training state is for resuming exactly."""
        free = ((at, info) for at, info in self.frames.items() if at not in self.run.exact)
        return [at for at, info in free if not (info.has_state or info.fields.exact)]

    @property
    def level(self) -> float | None:
        """The finest level of the frames that may become coarser; None if there are none."""
        return min((self.frames[at].location.level for at in self.may_fade), default=None)

    @property
    def may_go(self) -> list[int]:
        return [serial for serial in self.frames if serial not in self.run.staying]

    @property
    def is_wasteful(self) -> bool:
        """Whether frames that were dropped take most of it."""
        return (
            self.size > 2 * sum(info.location.size for info in self.frames.values()) + _FIXED_BYTES
        )

    @property
    def least_size(self) -> int:
        """About the bytes that are left if every frame that may go does."""
        if self.is_fixed:
            return self.size
        staying = (info for at, info in self.frames.items() if at in self.run.staying)
        return min(sum(info.location.size for info in staying), self.size)


def take(
    writers: Iterable[StretchedGroupWriter],
    sizes: Mapping[str, int],
    with_state: Collection[str],
    branched_from: Collection[str],
    keeps_first: bool,
) -> list[Run]:
    """List some groups. `with_state` and `branched_from` hold the ids of frames."""
    runs = [_run(writer, with_state, branched_from, keeps_first) for writer in writers]
    for run in runs:
        for serial, info in run.frames.items():
            if info.may_move:
                name = info.location.name
                _, frames = run.files.setdefault(name, (sizes.get(name, 0), {}))
                frames[serial] = info
    return runs


def _run(
    writer: StretchedGroupWriter,
    with_state: Collection[str],
    branched_from: Collection[str],
    keeps_first: bool,
) -> Run:
    group = writer.reader.listed
    with checked.parsing(writer.archive.reader, "index row", None):
        rules = Rules.parse(writer.reader.rules())
    frames = group.kept()
    serials, infos = list(frames), list(frames.values())
    exact = set(needed.needed(group, infos, (), branched_from, with_state))
    exact |= {ranking[0] for ranking in rules.rankings(infos) if ranking}
    exact |= {at for at, info in enumerate(infos) if not info.may_move or (keeps_first and not at)}
    of_states = [at for at, info in enumerate(infos) if info.id in with_state]
    # A state file may take its frozen weights from the frame before, if its own is inexact.
    exact |= {
        at - 1 for at in of_states if at and infos[at].tolerance and not infos[at - 1].tolerance
    }
    ends = (*of_states, len(infos) - 1) if infos else ()
    fixed = {at for at in ends if infos[at].may_move and infos[at].location.has_parts}
    staying = exact | rules.last_and_best(infos)
    exact, staying, fixed = ({serials[at] for at in one} for one in (exact, staying, fixed))
    return Run(writer, rules, frames, exact, staying, fixed)
