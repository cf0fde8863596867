"""`Trajectory`: one group of one archive, opened for reading or writing."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any

import numpy as np

from trajstore._base import limits
from trajstore._base.fields import FrameFields
from trajstore._frameworks.keras import trials, which_keras
from trajstore._history import attachments, checks
from trajstore._history.groups import Groups
from trajstore._history.requests import About, Storing
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory import copies
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.frames import FrameKey, Frames
from trajstore.trajectory.handle import Handle
from trajstore.trajectory.open_run import ArchiveOptions, OpenRun

KEYFRAME_INTERVAL = limits.USUAL_KEYFRAME_INTERVAL


def all_layers(model: Any) -> Iterator[Any]:
    """A model's layers, with each nested model replaced by its own."""
    for layer in model.layers:
        yield from all_layers(layer) if which_keras.inherits(layer, "Model") else (layer,)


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
        options = ArchiveOptions(
            tolerance=tolerance,
            keyframe_interval=keyframe_interval,
            parent=parent,
            include=include,
            exclude=exclude,
            parity=parity,
            segmented=segmented,
            sharded=sharded,
        )
        self.filename, self.mode = filename, mode
        self._run = OpenRun(Location.of(filename, storage_options), mode, group, options)
        super().__init__(self._run.history, None)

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
        """A copy of the archive's metadata, with this group's own under the names that it lacks."""
        archive = self._history.archive
        found = attachments.metadata_of_group(archive, self.group)
        found |= attachments.metadata_of_archive(archive)
        return copies.of(found, self._history.name, "run.metadata", "run.update_metadata({...})")

    @property
    def group_metadata(self) -> dict[str, Any]:
        """A copy of this group's own metadata, such as a trial's hyperparameters."""
        found, way = (
            attachments.metadata_of_group(self._history.archive, self.group),
            "run.update_metadata({...}, group=True)",
        )
        return copies.of(found, self._history.title, "run.group_metadata", way)

    def update_metadata(self, changes: Mapping[str, Any], *, group: bool = False) -> None:
        attachments.update_metadata(self._run.writer, changes, group)

    @property
    def attachments(self) -> Mapping[str, bytes]:
        return attachments.Attachments(self._history)

    def attach(self, name: str, data: bytes) -> None:
        """Store bytes under a name, such as a fitted preprocessor. The last of a name counts."""
        attachments.attach(self._run.writer, name, data)

    @property
    def handle(self) -> Handle:
        """gtar's methods, for keeping records of your own beside the weights."""
        return Handle(self._history, lambda: self._run.writer)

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
        self._run.append(source, extras, about, exact, state)

    def _restore(self, choose: Callable[[], StoredFrame], restore: Callable[..., Any]) -> Any:
        return self._run.restore(choose, restore)

    def save(self, model: Any, frame: str | int | None = None, only_weights: bool = False) -> None:
        """Store the model's architecture and, given a label as `frame`, its weights.

        Saving under a used label supersedes that frame.
        """
        writer, title = self._run.writer, self._history.title
        if self._run.rank_writer:
            raise UsageError(f"{title}: with `sharded`, use `append`.")
        if frame is None:
            if only_weights:
                raise UsageError(f"{title}: saving only the weights needs a label as `frame`.")
            writer.check()
            writer.write_model(self._run.capturer.model(model))
            return
        if isinstance(frame, bool) or not isinstance(frame, str | int | np.integer):
            raise UsageTypeError(f"{title}: a label is a str or an int, found {frame!r}.")
        how = Storing(supersede=True, models=not only_weights)
        writer.append(lambda: self._run.capturer.snapshot(model), About(str(frame)), how)

    def save_model(self, model: Any) -> None:
        """Store only the model's architecture."""
        self.save(model)

    def save_weights(self, model: Any, frame: str | int) -> None:
        """Store only the model's weights, under the label `frame`."""
        self.save(model, frame, only_weights=True)

    def tag(self, name: str, frame: FrameKey = -1) -> None:
        """Give a frame a second name, which works wherever a label does. A tag can be moved."""
        self._run.writer.tag(name, self._position(frame))

    def annotate(
        self,
        frame: FrameKey,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Add results to a stored frame, such as a test score. They replace their namesakes."""
        self._run.writer.annotate(self._position(frame), metrics, metadata)

    def flush(self) -> None:
        """Return once every appended frame is on disk and synced."""
        self._run.flush()

    def refresh(self) -> None:
        """Take in the frames that a writer has added since."""
        self._history.refresh()

    def close(self) -> None:
        """Flush, and give up the file. Closing twice is harmless."""
        self._run.close()

    def __enter__(self) -> "Trajectory":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._run.close(error)


def open_run_of(trajectory: Trajectory) -> OpenRun:
    """Return the inner object that a `Trajectory` wraps."""
    return trajectory._run


def around(run: OpenRun, filename: Any, appends: bool) -> Trajectory:
    """Give users a `Trajectory` for a run that inner code has opened for writing."""
    made = Trajectory.__new__(Trajectory)
    made.filename, made.mode, made._run = filename, "a" if appends else "w", run
    Frames.__init__(made, run.history, None)
    return made
