"""`Trajectory`: one group of one archive, opened for reading or writing."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import limits
from trajstore._base.fields import FrameFields
from trajstore._frameworks.keras import trials, which_keras
from trajstore._frameworks.torch.distributed import rank_groups, restoring
from trajstore._history import attachments, checks
from trajstore._history.groups import Groups
from trajstore._history.history import History, title_of
from trajstore._history.requests import About, Storing
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._storage import locations, urls
from trajstore.errors import TrajstoreError, UsageError, UsageTypeError
from trajstore.trajectory import copies
from trajstore.trajectory.frame import Frame, unwrap
from trajstore.trajectory.frames import FrameKey, Frames
from trajstore.trajectory.handle import Handle

if TYPE_CHECKING:
    from trajstore._frameworks.torch.distributed.rank_writer import RankWriter


KEYFRAME_INTERVAL = limits.USUAL_KEYFRAME_INTERVAL


def all_layers(model: Any) -> Iterator[Any]:
    """A model's layers, with each nested model replaced by its own."""
    for layer in model.layers:
        yield from all_layers(layer) if which_keras.inherits(layer, "Model") else (layer,)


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


class Trajectory(Frames):
    """A training history.

    Modes: "r" reads; "a" appends, creating the file if need be; "w" replaces the file or, with a
    `group`, starts only that group anew; "x" creates and never replaces. Every
    `keyframe_interval`-th frame is a keyframe, which holds no differences from earlier frames;
    that bounds the cost of reading any one frame.

    Frames are exact, unless a `tolerance` lets each weight be off by that much times the RMS of its
    tensor. A new `group` can branch from a `parent` frame. `include` and `exclude` are patterns
    over the names of the weights to store.

    With `parity`, which takes about 1% more room, readers mend small damage by themselves.

    `filename` may be a URL; `storage_options` then go to fsspec. In a bucket an archive grows by
    segments that never change. `segmented` gives a mount that cannot append cheaply the same.

    With `sharded`, True or a process group, every rank writes what it holds. Then opening,
    `append`, `flush`, `restore` and closing are collective. A reader needs no option.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        mode: str = "r",
        group: str | trials.Auto | None = None,
        *,
        tolerance: float | None = None,
        keyframe_interval: int = KEYFRAME_INTERVAL,
        parent: Frame | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] = (),
        storage_options: Mapping[str, Any] | None = None,
        parity: bool = True,
        segmented: bool = False,
        sharded: Any = False,
    ) -> None:
        name = checks.file_name(filename)
        if mode not in ("r", "a", "w", "x"):
            raise UsageError(f"{name}: `mode` must be 'r', 'a', 'w' or 'x', found {mode!r}.")
        if mode == "w":
            trials.refuse_replacing_all(name, group)
        group = trials.group_name(group)
        checks.group_name(name, group)
        interval = checks.whole_number(
            name, "keyframe_interval", keyframe_interval, 1, limits.KEYFRAME_INTERVAL
        )
        tolerance = checks.tolerance(name, tolerance)
        parity = checks.flag(name, "parity", parity)
        segmented = checks.flag(name, "segmented", segmented)
        included = None if include is None else checks.patterns(name, "include", include)
        excluded = checks.patterns(name, "exclude", exclude)
        if parent is not None and (not isinstance(parent, Frame) or group is None):
            raise UsageError(
                f"{name}: a branch needs a `group` of its own, and a Frame such as run.at('17') "
                f"for `parent`; found {group!r} and {parent!r}."
            )
        self.filename, self.mode = filename, mode
        path = locations.locate(name, storage_options)
        self._writer: Writer | None = None
        self._member: RankWriter | None = None
        self._sharded = sharded if rank_groups.is_wanted(name, sharded) else False
        if mode == "r":
            super().__init__(History.open(path, name, group), None)
            return
        from trajstore._frameworks.capture import Capturer  # readers need none of it

        def open_writer(make: Callable[..., Writer]) -> Writer:
            where = path if isinstance(path, urls.Url) else name
            writer = make(where, mode, group, interval, tolerance, parity, segmented=segmented)
            weakref.finalize(self, writer.abandon).atexit = False
            if mode == "w" and group is not None:
                attachments.clear_group_metadata(writer)
            _branch(writer, None if parent is None else unwrap(parent))
            return writer

        shown = path.shown if isinstance(path, urls.Url) else name
        self._capturer = Capturer(title_of(shown, group), included, excluded)
        if self._sharded is False:
            self._writer = open_writer(Writer)
        else:
            from trajstore._frameworks.torch.distributed import rank_writer

            ranks = rank_groups.join(shown, sharded)
            self._member = rank_writer.RankWriter(
                ranks, self._capturer, (path, group), open_writer, parity
            )
            self._writer, self._sharded = self._member.writer, ranks
            weakref.finalize(self, self._member.abandon).atexit = False
        super().__init__(self._writer.history, None)

    @property
    def group(self) -> str | None:
        """The group that is open; None for the unnamed one."""
        return self._history.group_name

    @property
    def groups(self) -> Groups:
        """All groups of the archive, by name. Prints as a tree of branches."""
        return Groups(self._history.archive)

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the archive's own metadata, which all its groups share."""
        found = attachments.metadata(self._history)
        return copies.of(found, self._history.name, "run.metadata", "run.update_metadata({...})")

    @property
    def group_metadata(self) -> dict[str, Any]:
        """A copy of this group's own metadata, such as a trial's hyperparameters."""
        found, way = (
            attachments.metadata(self._history, True),
            "run.update_metadata({...}, group=True)",
        )
        return copies.of(found, self._history.title, "run.group_metadata", way)

    def update_metadata(self, changes: Mapping[str, Any], *, group: bool = False) -> None:
        attachments.update_metadata(self._writing(), changes, group)

    @property
    def attachments(self) -> Mapping[str, bytes]:
        return attachments.Attachments(self._history)

    def attach(self, name: str, data: bytes) -> None:
        """Store bytes under a name, such as a fitted preprocessor. The last of a name counts."""
        attachments.attach(self._writing(), name, data)

    @property
    def handle(self) -> Handle:
        """gtar's methods, for keeping records of your own beside the weights."""
        return Handle(self._history, self._writing)

    def _writing(self) -> Writer:
        if self._writer is None:
            raise UsageError(f"{self._history.name}: opened for reading. Pass mode='a' to append.")
        return self._writer

    def append(
        self,
        source: Any,
        label: str | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        extras: Mapping[str, Any] | None = None,
        exact: bool = False,
        state: bool = False,
        epoch: int | None = None,
        step: int | None = None,
    ) -> None:
        """Add a frame. Returns once the values are copied; they are written in the background.

        `source` is a model, or a (nested) mapping of arrays, models and optimizers. `label`
        defaults to the frame's position. `extras` are arrays that are not weights. `exact`
        sets the tolerance aside for this frame. `state` does too, and also stores each Keras
        model's optimizer and random state. `epoch` and `step` are the frame's.
        """
        writer = self._writing()
        if label is not None and not isinstance(label, str):
            raise UsageTypeError(
                f"{self._history.title}: a label is a str, found {label!r}. An int would read as "
                f"a position later on, so pass {str(label)!r}."
            )
        epoch, step = (
            None if value is None else checks.count(self._history.title, name, value)
            for name, value in (("epoch", epoch), ("step", step))
        )
        about = About(label, metrics, metadata, FrameFields(epoch=epoch, step=step))
        capturer, how = self._capturer, Storing(exact or state)
        if not (member := self._member):
            writer.append(
                partial(capturer.snapshot, source, extras, state, waits=False), about, how
            )
            return

        def bind(_: None) -> Any:
            return (walk := capturer.walk(source, state)), capturer.bindings(walk, extras, None)

        member.run("append", lambda: writer.append(member.take, about, how), bind)

    def _restore(self, choose: Callable[[], StoredFrame], restore: Callable[..., Any]) -> Any:
        if self._sharded is False:
            return super()._restore(choose, restore)
        with contextlib.ExitStack() as stack:
            ranks = rank_groups.join(self._history.name, self._sharded)
            if not self._member:
                stack.push(lambda kind, error, trace: ranks.end(error))
            return restoring.together(ranks, self._history, choose, restore)

    def save(self, model: Any, frame: str | int | None = None, only_weights: bool = False) -> None:
        """Store the model's architecture and, given a label as `frame`, its weights.

        Saving under a used label supersedes that frame.
        """
        writer, title = self._writing(), self._history.title
        if self._member:
            raise UsageError(f"{title}: with `sharded`, use `append`.")
        if frame is None:
            if only_weights:
                raise UsageError(f"{title}: saving only the weights needs a label as `frame`.")
            writer.check()
            writer.write_model(self._capturer.model(model))
            return
        if isinstance(frame, bool) or not isinstance(frame, str | int | np.integer):
            raise UsageTypeError(f"{title}: a label is a str or an int, found {frame!r}.")
        how = Storing(supersede=True, models=not only_weights)
        writer.append(lambda: self._capturer.snapshot(model), About(str(frame)), how)

    def save_model(self, model: Any) -> None:
        """Store only the model's architecture."""
        self.save(model)

    def save_weights(self, model: Any, frame: str | int) -> None:
        """Store only the model's weights, under the label `frame`."""
        self.save(model, frame, only_weights=True)

    def tag(self, name: str, frame: FrameKey = -1) -> None:
        """Give a frame a second name, which works wherever a label does. A tag can be moved."""
        self._writing().tag(name, self._position(frame))

    def annotate(
        self,
        frame: FrameKey,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Add results to a stored frame, such as a test score. They replace their namesakes."""
        self._writing().annotate(self._position(frame), metrics, metadata)

    def flush(self) -> None:
        """Return once every appended frame is on disk and synced."""
        if self._member:
            self._member.run("flush", lambda: self._writing().flush())
        elif self._writer:
            self._writer.flush()

    def refresh(self) -> None:
        """Take in the frames that a writer has added since."""
        self._history.refresh()

    def close(self) -> None:
        """Flush, and give up the file. Closing twice is harmless."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        try:
            if self._member:
                self._member.close(error)
            elif self._writer:
                self._writer.close()
        finally:
            self._history.close()

    def __enter__(self) -> "Trajectory":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self._close(error)
        except TrajstoreError as failure:
            # Do not bury the report of a failed write under its own echo.
            if error is None or error.__cause__ is None or error.__cause__ is not failure.__cause__:
                raise

    def __getstate__(self) -> dict[str, Any]:
        if self._writer:
            raise UsageTypeError(
                f"{self._history.name}: a writer cannot be pickled. Open a reader and pass that."
            )
        return vars(self) | {"_sharded": False}
