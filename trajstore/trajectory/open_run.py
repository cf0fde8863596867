"""One group of one archive while it is open. `Trajectory` wraps this, and inner code uses it."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from trajstore._base.base_models import BaseChoice
from trajstore._formats import opening
from trajstore._frameworks import trials
from trajstore._frameworks.torch.distributed import rank_groups, restoring
from trajstore._history import attachments, base_choices, casting, checks, earlier_runs
from trajstore._history.history import History, title_of
from trajstore._history.quota import rules
from trajstore._history.quota.rules import Keep
from trajstore._history.requests import About, Storing
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._storage.location import Location
from trajstore.errors import TrajstoreError, UsageError, UsageTypeError
from trajstore.trajectory.frame import Frame, unwrap

if TYPE_CHECKING:
    from trajstore._frameworks.capture import Capturer
    from trajstore._frameworks.torch.distributed.rank_writer import RankWriter


Base = str | os.PathLike[str] | Frame | Literal[False] | None


@dataclass(frozen=True, kw_only=True)
class ArchiveOptions:
    """How frames are stored. `Trajectory` says what each option means."""

    tolerance: float | None = None
    keyframe_interval: int | None = None
    parent: Frame | None = None
    include: str | Iterable[str] | None = None
    exclude: str | Iterable[str] = ()
    parity: bool = True
    segmented: bool = False
    sharded: Any = False
    base: Base = None
    max_memory: int | float | str | None = None
    max_size: int | float | str | None = None
    max_tolerance: float = rules.MAX_TOLERANCE
    keep: Keep | None = None
    dtype: Any = None
    monitor: str | None = None
    mode: str = "auto"

    def quota(self, title: str) -> rules.Quota:
        limits = self.max_size, self.max_tolerance, self.keep
        return rules.checked(title, *limits, self.monitor, self.mode)


class OpenRun:
    def __init__(
        self,
        location: Location,
        mode: str = "r",
        group: str | trials.Auto | None = None,
        options: ArchiveOptions | None = None,
    ) -> None:
        name, options = location.name, options or ArchiveOptions()
        if mode not in ("r", "a", "w", "x"):
            raise UsageError(f"{name}: `mode` must be 'r', 'a', 'w' or 'x', found {mode!r}.")
        if mode == "w":
            trials.refuse_replacing_all(name, group)
        group, parent = trials.group_name(group), options.parent
        checks.group_name(name, group)
        interval = checks.keyframe_interval(name, options.keyframe_interval)
        tolerance = checks.tolerance(name, options.tolerance)
        dtype = checks.float_type(name, options.dtype)
        parity = checks.flag(name, "parity", options.parity)
        segmented = checks.flag(name, "segmented", options.segmented)
        include, quota = options.include, options.quota(name)
        if mode == "r" and quota.is_set:
            raise UsageError(
                f"{name}: `max_size` and `keep` are for a writer, with mode 'a' or 'w'. To make an "
                "archive smaller once, call `trajstore.prune`."
            )
        included = None if include is None else checks.patterns(name, "include", include)
        excluded = checks.patterns(name, "exclude", options.exclude)
        if parent is not None and (not isinstance(parent, Frame) or group is None):
            raise UsageError(
                f"{name}: a branch needs a `group` of its own, and a Frame such as run.at('17') "
                f"for `parent`; found {group!r} and {parent!r}."
            )
        self._writer: Writer | None = None
        self.rank_writer: RankWriter | None = None  # if several ranks write together
        self._sharded = options.sharded if rank_groups.is_wanted(name, options.sharded) else False
        location = with_settings(location, options.base, options.max_memory)
        if mode == "r":
            self.history = History.open(location, group)
            return
        from trajstore._frameworks.capture import Capturer  # readers need none of it
        from trajstore._frameworks.in_place import InPlace

        if dtype and self._sharded is not False and casting.may_overflow(dtype):
            raise UsageError(f"{name}: a sharded run cannot be stored as {dtype}. Use bfloat16.")
        if dtype:
            opening.require_packed(opening.features_by_name(location), name, "take a `dtype`")
        base: BaseChoice | bool | None = False if options.base is False else None
        if options.base is not None and options.base is not False:
            if self._sharded is not False:
                raise UsageError(f"{name}: a sharded run cannot use a `base`. Leave that out.")
            opening.require_packed(opening.features_by_name(location), name, "stand on a base")
            base = base_choices.open_chosen(location, _unwrapped(options.base))

        def open_writer(make: Callable[..., Writer]) -> Writer:
            writer = make(location, mode, group, interval, tolerance, parity, segmented, quota)
            weakref.finalize(self, writer.abandon).atexit = False
            is_packed = writer.history.archive.features.is_packed
            writer.base = base_choices.WritersBase(location, base if is_packed else False)
            if mode == "w" and group is not None:
                attachments.clear_group_metadata(writer)
            _branch(writer, None if parent is None else unwrap(parent))
            return writer

        self.capturer = Capturer(
            title_of(name, group), included, excluded, dtype, location.max_memory
        )
        if self._sharded is False:
            self._writer = open_writer(Writer)
            if self._writer.history.archive.features.is_packed:
                self.capturer.in_place = InPlace(
                    partial(_room, self._writer, weakref.proxy(self.capturer))
                )
        else:
            from trajstore._frameworks.torch.distributed import rank_writer

            self._sharded = rank_groups.join(name, self._sharded)
            self.rank_writer = rank_writer.RankWriter(
                self._sharded, self.capturer, (location, group), open_writer, parity
            )
            self._writer = self.rank_writer.writer
            weakref.finalize(self, self.rank_writer.abandon).atexit = False
        self.history = self._writer.history

    @property
    def writer(self) -> Writer:
        if self._writer is None:
            raise UsageError(f"{self.history.name}: opened for reading. Pass mode='a' to append.")
        return self._writer

    def append(
        self, source: Any, extras: Mapping[str, Any] | None, about: About, exact: bool, state: bool
    ) -> None:
        writer, capturer, how = self.writer, self.capturer, Storing(exact or state)
        if not (ranks := self.rank_writer):
            capture = partial(capturer.snapshot, source, extras, state, waits=False)
            if isinstance(source, Frame) and unwrap(source).reader.models():
                capture = partial(capturer.copy_of_frame, unwrap(source), extras, state)
            writer.append(capture, about, how)
            return

        def bind(_: None) -> Any:
            return (walk := capturer.walk(source, state)), capturer.bindings(walk, extras, None)

        ranks.run("append", lambda: writer.append(ranks.take, about, how), bind)

    def set_aside(self, successor: str | None = None) -> str:
        """Move the group's run to a numbered name, and return that. Only rank 0 calls this.

        The group's own name then stands for a new run, or for the one that was called `successor`.
        """
        archive, name = self.history.archive, self.history.group_name
        new_name = earlier_runs.next_name(name, archive.group_names())
        former: dict[str | None, str | None] = {new_name: name}
        if successor is not None:
            former[name] = successor
        records = attachments.metadata_after_renaming(archive, former, successor or name)
        self.writer.set_aside(new_name, successor, records)
        if self.rank_writer:
            self.rank_writer.open_parts()
        return new_name

    def restore(self, choose: Callable[[], StoredFrame], restore: Callable[..., Any]) -> Any:
        """Restore the frame that `choose` gives: the same one on all ranks, if there are any."""
        if self._sharded is False:
            return restore(choose(), lambda: None)
        with contextlib.ExitStack() as stack:
            ranks = rank_groups.join(self.history.name, self._sharded)
            if not self.rank_writer:
                stack.push(lambda kind, error, trace: ranks.end(error))
            return restoring.together(ranks, self.history, choose, restore)

    def flush(self) -> None:
        if self.rank_writer:
            self.rank_writer.run("flush", lambda: self.writer.flush())
        elif self._writer:
            self._writer.flush()

    def close(self, error: BaseException | None = None, *, repeat: bool = True) -> None:
        """Finish writing and give up the file. `error` is what is being raised, if anything is.

        With `repeat`, a failure that was raised before is raised again, unless a frame followed it.
        """
        try:
            if self.rank_writer:
                self.rank_writer.close(error)
            elif self._writer:
                self._writer.close(repeat=repeat)
        except TrajstoreError as failure:
            # Do not bury the report of a failed write under its own echo.
            if error is None or error.__cause__ is None or error.__cause__ is not failure.__cause__:
                raise
        finally:
            self.history.close()
            if self._writer:
                self.capturer.buffers.close()

    def __enter__(self) -> "OpenRun":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(error)

    def __getstate__(self) -> dict[str, Any]:
        if self._writer:
            raise UsageTypeError(
                f"{self.history.name}: a writer cannot be pickled. Open a reader and pass that."
            )
        return vars(self) | {"_sharded": False}


def with_settings(location: Location, base: Base, max_memory: Any = None) -> Location:
    """Note in a location where to look for the base, and how much memory may be added."""
    if base is not None and base is not False:
        location = replace(location, base=base_choices.name_of(location, _unwrapped(base)))
    if max_memory is not None:
        location = replace(location, max_memory=checks.max_memory(location.name, max_memory))
    return location


def _room(writer: Writer, capturer: "Capturer") -> int:
    return writer.room_for_a_copy(capturer.buffers.free_bytes()) - capturer.pinned_bytes


def _unwrapped(base: Any) -> Any:
    return unwrap(base) if isinstance(base, Frame) else base


def _branch(writer: Writer, parent: StoredFrame | None) -> None:
    if parent is not None and len(history := writer.history):
        known = history.frame(0).info.fields.parent
        if known is None or known.id != parent.info.id:
            writer.close()
            history.close()
            raise UsageError(
                f"{history.title} has frames already, and did not branch from "
                f"{parent.label!r}. Choose a new group."
            )
    writer.parent = parent
