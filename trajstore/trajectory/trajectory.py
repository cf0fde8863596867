"""`Trajectory`: one group of one archive, opened for reading or writing."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any

import numpy as np

from trajstore._base import text
from trajstore._base.fields import FrameFields
from trajstore._frameworks import trials
from trajstore._frameworks.keras import which_keras
from trajstore._history import attachments, checks, following, logs
from trajstore._history.groups import Groups
from trajstore._history.quota.rules import MAX_TOLERANCE, Keep
from trajstore._history.requests import About, Storing
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory import copies
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.frames import FrameKey, Frames
from trajstore.trajectory.handle import Handle
from trajstore.trajectory.open_run import ArchiveOptions, Base, OpenRun


def all_layers(model: Any) -> Iterator[Any]:
    """Yield a Keras model's layers, with each nested model replaced by its own layers.

    Args:
        model: A Keras model.

    Example:
        names = [layer.name for layer in trajstore.all_layers(model)]
    """
    for layer in model.layers:
        yield from all_layers(layer) if which_keras.inherits(layer, "Model") else (layer,)


class Trajectory(Frames):
    """One run's training history: a group of an archive, open for reading or writing.

    It is a sequence of frames, with all the methods of `Frames`. Close it, or use it in a `with`
    block.

    Args:
        filename: The archive's path or URL.
        mode: "r" reads. "a" appends, and creates the file if need be. "w" replaces the file or,
            with a `group`, starts only that group anew. "x" creates the file, and fails if it
            exists.
        group: The name of the run within the archive, or `trajstore.AUTO`. None is the unnamed
            group; a reader gets the archive's only group if there is no unnamed one.
        tolerance: How far a stored weight may be off, as a fraction of its tensor's root mean
            square, such as 1e-3. By default, frames are exact.
        keyframe_interval: Store every n-th frame whole, not as differences from earlier frames. A
            smaller number (1 to 1024) reads single frames faster and takes more room. By
            default it is every 32nd, or fewer if steps change so little that they read fast.
        parent: The frame that a new `group` branches from.
        include: Patterns such as `"head/*"`. Only weights whose names match are stored.
        exclude: Patterns for the names of weights to leave out.
        storage_options: Options for fsspec, such as credentials, if `filename` is a URL.
        parity: Whether to store about 1% more bytes, with which readers repair small damage.
        segmented: Whether to grow the archive by files that never change, as is done in a bucket.
            This suits a mounted file system that cannot append cheaply.
        sharded: True or a PyTorch process group, to have every rank write the shards that it holds.
            All ranks must then open, `append`, `flush`, `restore` and close together. A single
            process needs no option to read such an archive.
        base: Weights that are kept elsewhere, so that only differences from them are stored: a Hub
            model's name, a folder, a .safetensors file or a `Frame` of another archive. By default
            a PEFT model's frozen weights are left in its own base; False stores everything. For a
            reader, it says where the base is now.
        max_memory: The most memory that writing or reading may add, in bytes or as text such as
            "2GB", besides the arrays that you ask for. By default, half of what is free.
        max_size: The most room that all of the archive's files may take at any moment, in bytes or
            as text such as "20GB". Older frames become less exact as far as needed, and after that
            some are dropped.
        max_tolerance: The coarsest that `max_size` may make a frame. With 0, frames are only
            dropped.
        keep: A `Keep` that says which frames stay. The others are dropped as the run goes on.
        dtype: "bfloat16", "float16" or "float32", or a framework's own name for it. Weights of a
            wider float type are stored rounded to this one, unless the frame has training state.

    Attributes:
        filename: The `filename` that was given.
        mode: The `mode` that was given.

    Example:
        with trajstore.Trajectory("new.tar", "w") as run:
            run.append({"w": np.zeros(3)}, metrics={"loss": 0.5})
        with trajstore.Trajectory("new.tar") as run:
            print(run[-1]["w"], run.metrics["loss"])
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        mode: str = "r",
        group: str | trials.Auto | None = None,
        *,
        tolerance: float | None = None,
        keyframe_interval: int | None = None,
        parent: Frame | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] = (),
        storage_options: Mapping[str, Any] | None = None,
        parity: bool = True,
        segmented: bool = False,
        sharded: Any = False,
        base: Base = None,
        max_memory: int | float | str | None = None,
        max_size: int | float | str | None = None,
        max_tolerance: float = MAX_TOLERANCE,
        keep: Keep | None = None,
        dtype: Any = None,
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
            base=base,
            max_memory=max_memory,
            max_size=max_size,
            max_tolerance=max_tolerance,
            keep=keep,
            dtype=dtype,
        )
        self.filename, self.mode = filename, mode
        self._run = OpenRun(Location.of(filename, storage_options), mode, group, options)
        super().__init__(self._run.history, None)

    @property
    def group(self) -> str | None:
        """The name of the group that is open, or None for the unnamed group."""
        return self._history.group_name

    @property
    def groups(self) -> Groups:
        """All groups of the archive, by name. Prints as a tree of branches."""
        return Groups(self._history.archive)

    @property
    def logs(self) -> dict[str, np.ndarray]:
        """Every metric that was logged, with or without a frame, and `step` and `epoch`.

        As in `metrics`, the arrays are equally long, and have NaN for gaps. They have a row for
        each frame, also for one that was dropped, and for each other moment with a metric.
        """
        found = logs.columns(logs.of_group(self._history.group))
        way = "run.annotate(frame, metrics={...})"
        return copies.of(found, self._history.title, "run.logs", way)

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the archive's metadata, plus this group's entries that the archive lacks."""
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
        """Add entries to the stored metadata, replacing those of the same name.

        Args:
            changes: The entries, with values that JSON can hold.
            group: Whether to change this group's own metadata instead of the archive's.

        Example:
            with trajstore.Trajectory("run.tar", "a") as run:
                run.update_metadata({"dataset": "v2"})
        """
        attachments.update_metadata(self._run.writer, changes, group)

    @property
    def attachments(self) -> Mapping[str, bytes]:
        """The bytes that `attach` stored, as a read-only mapping by name."""
        return attachments.Attachments(self._history)

    def attach(self, name: str, data: bytes) -> None:
        """Store bytes beside the frames, such as a tokenizer or a fitted preprocessor.

        Args:
            name: The key in `attachments`. A later attachment of the same name replaces this one.
            data: The bytes.

        Example:
            with trajstore.Trajectory("run.tar", "a") as run:
                run.attach("classes.txt", b"cat dog")
                print(run.attachments["classes.txt"])
        """
        attachments.attach(self._run.writer, name, data)

    @property
    def handle(self) -> Handle:
        """A `Handle` with gtar's methods, for keeping records of your own beside the weights."""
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
        """Add a frame. The call returns once the values are copied, before they are written.

        Args:
            source: A model, or arrays, models and optimizers nested in dicts, lists and tuples.
            label: The frame's name. By default, its position as a string.
            metrics: Numbers by name, such as the loss.
            metadata: Any other values by name that JSON can hold.
            extras: Arrays by name that are not weights, such as predictions.
            exact: Whether to store this frame exactly, in spite of a `tolerance`.
            state: Whether to store each Keras model's optimizer and random state too. This also
                makes the frame exact.
            epoch: The value of `Frame.epoch`.
            step: The value of `Frame.step`.

        Example:
            with trajstore.Trajectory("run.tar", "a") as run:
                run.append(model, "tuned", metrics={"loss": 0.25})
        """
        if label is not None and not isinstance(label, str):
            advice = ""
            if isinstance(label, int | np.integer):
                advice = f" An int would read as a position later on, so pass {str(label)!r}."
            raise UsageTypeError(
                f"{self._history.title}: a label is a str, found {text.brief(label)}.{advice}"
            )
        epoch, step = (
            None if value is None else checks.count(self._history.title, name, value)
            for name, value in (("epoch", epoch), ("step", step))
        )
        fields = FrameFields(epoch=epoch, step=step, exact=bool(exact) or None)
        about = About(label, metrics, metadata, fields)
        self._run.append(source, extras, about, exact, state)

    def _restore(self, choose: Callable[[], StoredFrame], restore: Callable[..., Any]) -> Any:
        return self._run.restore(choose, restore)

    def save(self, model: Any, frame: str | int | None = None, only_weights: bool = False) -> None:
        """Store a Keras model's architecture, its weights or both, as keras_gtar does.

        Args:
            model: The model.
            frame: The label for the weights. It supersedes an earlier frame with that label. With
                None, only the architecture is stored.
            only_weights: Whether to leave out the architecture.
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
            raise UsageTypeError(f"{title}: a label is a str or an int, found {text.brief(frame)}.")
        how = Storing(supersede=True, models=not only_weights)
        writer.append(lambda: self._run.capturer.snapshot(model), About(str(frame)), how)

    def save_model(self, model: Any) -> None:
        """Store only a Keras model's architecture.

        Args:
            model: The model.
        """
        self.save(model)

    def save_weights(self, model: Any, frame: str | int) -> None:
        """Store only a Keras model's weights.

        Args:
            model: The model.
            frame: The label for the weights. It supersedes an earlier frame with that label.
        """
        self.save(model, frame, only_weights=True)

    def tag(self, name: str, frame: FrameKey = -1) -> None:
        """Give a frame a second name, which works wherever a label does.

        Args:
            name: The tag. If another frame has it, it moves to this one.
            frame: A position, a label, a tag or a `Frame`.

        Example:
            with trajstore.Trajectory("run.tar", "a") as run:
                run.tag("release", run.best("val_loss"))
        """
        self._run.writer.tag(name, self._position(frame))

    def annotate(
        self,
        frame: FrameKey,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Add results to a stored frame, replacing those of the same name.

        Args:
            frame: A position, a label, a tag or a `Frame`.
            metrics: Numbers by name, such as a test score.
            metadata: Any other values by name that JSON can hold.

        Example:
            with trajstore.Trajectory("run.tar", "a") as run:
                run.annotate(-1, {"test_accuracy": 0.93})
        """
        self._run.writer.annotate(self._position(frame), metrics, metadata)

    def flush(self) -> None:
        """Return once every appended frame is on disk and synced."""
        self._run.flush()

    def refresh(self) -> None:
        """Pick up the frames that a writer has added since this run was opened or refreshed."""
        self._history.refresh()

    def follow(
        self, model: Any = None, *, timeout: float | None = None, part: str | None = None
    ) -> Iterator[Frame]:
        """Yield the newest frame, and then wait for later ones, each already put into `model`.

        Frames that come and go while the loop's body runs are skipped.

        Args:
            model: A PyTorch, Keras or Flax model, or a dict of arrays, to keep equal to the frame.
                Values are cast to its types. PyTorch's tensors are patched in place.
            timeout: End after waiting this many seconds for a frame. By default, wait for ever.
            part: The name of one model in a frame that has several, or of a submodel.

        Example:
            for frame in run.follow(model, timeout=0.1):
                print(frame.label, model(x[:1]))
        """
        from trajstore._frameworks.following import FollowingModel

        history = self._history
        timeout = checks.timeout(history.title, timeout)
        live = None if model is None else FollowingModel(model, part, history.location.max_memory)
        use = live.show if live else lambda frame: frame.reader
        return map(Frame, following.newest_frames(history, timeout, use))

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
