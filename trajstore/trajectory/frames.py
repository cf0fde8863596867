"""`Frames`: the methods that a whole history shares with a slice of it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from trajstore._analysis import best, selection, series
from trajstore._analysis.diff import Diff
from trajstore._base import optional, text
from trajstore._base import progress as progress_bar
from trajstore._base.types import FrameInfo
from trajstore._formats.stretches.reading import DroppedError
from trajstore._history import checks, logs, metrics
from trajstore._history.history import History
from trajstore._history.state_files.reading import with_state
from trajstore._history.stored import StoredFrame
from trajstore.errors import DamageError, NotFoundError, UsageError, UsageTypeError
from trajstore.trajectory import copies, display
from trajstore.trajectory.frame import Frame, unwrap
from trajstore.trajectory.two_frames import diff

if TYPE_CHECKING:
    from trajstore._analysis.doctor.findings import Diagnosis
    from trajstore._analysis.pca import Projection
    from trajstore._analysis.stats import Stats

Patterns = str | Iterable[str] | None
FrameKey = int | str | Frame
Selection = slice | Iterable[FrameKey] | None
ExtraClasses = Mapping[str, Any] | Iterable[Any] | None


class Frames:
    """A sequence of frames, such as a slice of a `Trajectory`. It reads nothing until used.

    Wherever a frame is asked for, an int is a position in this view, a str is a label or a tag, and
    a `Frame` is itself. Indexing with a slice, a list or a boolean array gives another view.

    Example:
        for frame in run[::2]:
            print(frame.label, frame.metrics)
    """

    def __init__(self, history: History, positions: Sequence[int] | None) -> None:
        self._history = history
        self._chosen = positions
        self._serials = () if positions is None or history.closed else history.group.serials()

    @property
    def _positions(self) -> Sequence[int]:
        if self._chosen is None:
            return range(len(self._history))
        if not self._history.closed and self._history.group.dropped_count():
            # A view keeps to its frames when others are dropped, and loses those that are.
            now, then = self._history.group.serials(), self._serials
            if now != then:
                found = (_position_in(now, then[position]) for position in self._chosen)
                self._chosen, self._serials = [at for at in found if at is not None], now
        return self._chosen

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Frame]:
        positions, serials = self._positions, self._history.group.serials()
        return self._still_there(serials[position] for position in positions)

    def _still_there(self, serials: Iterable[int]) -> Iterator[Frame]:
        """Yield frames, and pass over any that a writer drops before its turn comes."""
        history = self._history
        for serial in serials:
            group = history.group
            position = _position_in(group.serials(), serial) if group.dropped_count() else serial
            if position is not None and _is_there(frame := history.frame(position)):
                yield Frame(frame)

    def __contains__(self, frame: object) -> bool:
        """Return whether a label, a tag or a `Frame` is among these frames."""
        if isinstance(frame, str):
            return (at := self._history.find(frame)) is not None and at in self._positions
        if not isinstance(frame, Frame):
            return False
        try:
            self._position(frame)
        except UsageError:
            return False
        return True

    @overload
    def __getitem__(self, which: FrameKey) -> Frame: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, which: slice | Iterable[FrameKey]) -> "Frames": ...

    def __getitem__(self, which: Any) -> "Frame | Frames":
        if isinstance(which, slice):
            ends = (which.start, which.stop)
            if any(isinstance(end, str | Frame) for end in ends):
                raise UsageError(
                    f"{self._history.title}: a slice takes positions, found {ends}. "
                    "`run.at(label).index` gives a label's position."
                )
            return Frames(self._history, self._positions[which])
        if isinstance(which, np.ndarray) and which.ndim == 1 and which.dtype == bool:
            if len(which) != len(self):
                raise UsageError(
                    f"{self._history.title}: expected a mask of {len(self)}, found {len(which)}."
                )
            which = np.flatnonzero(which)
        if _is_many(which):
            return Frames(self._history, [self._position(one) for one in which])
        return which if isinstance(which, Frame) else Frame(self._stored(which))

    def _position(self, frame: FrameKey) -> int:
        history, positions = self._history, self._positions
        if isinstance(frame, Frame):
            for at in (frame.index, history.group.labelled(frame.label)):
                if at is not None and at in positions and Frame(history.frame(at)) == frame:
                    return at
            raise UsageError(f"{history.title}: {frame!r} is not one of these frames.")
        if not isinstance(frame, str):
            return positions[history.index_in(frame, len(positions))]
        position = history.position_of(frame)
        if position not in self._positions:
            raise NotFoundError(
                f"{history.title}: frame {frame!r} is outside this view of "
                f"{text.listing(self.frames)}."
            )
        return position

    def _stored(self, frame: FrameKey) -> StoredFrame:
        if isinstance(frame, Frame):
            return unwrap(frame)
        return self._history.frame(self._position(frame))

    def _select(self, frames: Selection) -> "Frames | list[Frame]":
        if frames is None or isinstance(frames, Frames):
            return self if frames is None else frames
        if isinstance(frames, slice | np.ndarray):
            return self[frames]
        many: Any = frames if _is_many(frames) else [frames]
        return [Frame(self._stored(one)) for one in many]

    def _view(self, frames: Selection) -> "Frames":
        chosen = self._select(frames)
        return chosen if isinstance(chosen, Frames) else self[chosen]

    @property
    def frames(self) -> list[str]:
        """The frames' labels, in order."""
        labels = self._history.labels()
        return labels if self._chosen is None else [labels[i] for i in self._positions]

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """An array for each metric, with a value for each frame: NaN where a frame lacks it."""
        found, way = metrics.columns(view_of(self).infos()), "run.annotate(frame, metrics={...})"
        return copies.of(found, self._history.title, "run.metrics", way)

    @property
    def fits(self) -> list["Frames"]:
        """A list with a view for each call of `fit` that logged any of these frames."""
        found = defaultdict(list)
        for position, info in zip(self._positions, view_of(self).infos(), strict=False):
            if info.fields.fit is not None:
                found[info.fields.fit].append(position)
        return [Frames(self._history, positions) for positions in found.values()]

    def at(self, label: str) -> Frame:
        """Return the frame that has a label or tag.

        Args:
            label: The label or tag. An int is read as a label here, not as a position.
        """
        return self[str(label)]

    def best(self, metric: str | None = None, mode: str = "auto") -> Frame:
        """Return the frame with the best value of a metric, skipping NaN and NaN weights.

        If the metric was better at a moment that has no frame, one line says so.

        Args:
            metric: The metric's name. By default the one that `compare` would choose.
            mode: "min" if lower values are better, "max" if higher ones are, or "auto" to tell from
                the metric's name.

        Example:
            model = run.load(run.best("val_loss"))
        """
        history, positions = view = view_of(self)
        infos = view.infos()
        metric = best.usual_metric(history, infos, metric)
        row = next(best.ranked(history, positions, infos, metric, mode))
        if len(positions) == len(history):
            best.tell_of_a_better_value(history, infos[row], metric, mode)
        return self[row]

    def to_pandas(self) -> Any:
        """Return a pandas DataFrame with a row a frame: label, epoch, step, time, fit and metrics.

        The labels sort in the order of training. A metric that is named like one of the first five
        columns gets "metrics/" before its name.
        """
        pandas, infos = optional.load("pandas", "to_pandas"), view_of(self).infos()

        def counts(name: str) -> Any:
            return pandas.array([getattr(info.fields, name) for info in infos], "Int64")

        times = np.array([info.time for info in infos], float)
        own = {
            "label": selection.in_order([info.label for info in infos]),
            "epoch": counts("epoch"),
            "step": counts("step"),
            "time": pandas.to_datetime(times, unit="s", utc=True, errors="coerce"),
            "fit": counts("fit"),
        }
        columns = metrics.columns_after(own, infos)
        return pandas.DataFrame(columns, pandas.Index(self._positions, name="index"))

    def get_weights(self, frame: FrameKey = -1) -> list[np.ndarray]:
        """Return copies of a frame's weights, in the order of `model.get_weights()`.

        Args:
            frame: A position, a label, a tag or a `Frame`.
        """
        found = self._stored(frame)
        copies: dict[int, np.ndarray] = {}  # tied tensors stay one array
        weights = []
        for slot, spec, array in zip(
            found.slots.values(), found.specs(), found.read(), strict=True
        ):
            own = slot if spec.alias_of is None else spec.alias_of
            weights.append(copies[own] if own in copies else copies.setdefault(own, array.copy()))
        return weights

    def series(self, name: str, index: Any = ...) -> np.ndarray:
        """Return one tensor over time: `frame[name][index]` for each frame, stacked.

        Args:
            name: The name of a weight or an extra.
            index: A NumPy index into the tensor. By default, all of it.

        Example:
            one_weight = run.series("dense/kernel", (0, 1))
        """
        positions = self._positions
        with self._history.holding_files():
            return series.series(self._history.frames(positions), len(positions), name, index)

    def diff(
        self, a: FrameKey, b: FrameKey, *, state: bool = False, effective: bool = False
    ) -> Diff:
        """Return a `Diff` of what changed from one frame to another.

        Args:
            a: The frame to start from: a position, a label, a tag or a `Frame`.
            b: The frame to compare it with.
            state: Whether to compare the training state instead of the weights.
            effective: Whether to compare the weights that the model computes with: LoRA adapters
                merged in, and quantized integers multiplied by their scales.

        Example:
            print(run.diff(0, -1))
        """
        old, new = Frame(self._stored(a)), Frame(self._stored(b))
        return diff(old, new, state=state, effective=effective)

    def stats(
        self, names: Patterns = None, *, progress: bool = True, effective: bool = False
    ) -> "Stats":
        """Return `Stats`, with figures such as the norm of each tensor in each frame.

        Updates are measured from the previous frame of this view, and distances from its first.

        Args:
            names: Patterns such as `"*/kernel"` that choose the weights. By default, all.
            progress: Whether to show a progress bar if the work takes over two seconds.
            effective: Whether to take the weights that the model computes with, as `diff` can. That
                reads every frame.
        """
        from trajstore._analysis.stats import Stats

        return Stats(self._history, self._positions, names, progress, effective)

    def average(
        self,
        frames: Selection = None,
        *,
        decay: float | None = None,
        weights: Iterable[float] | None = None,
        progress: bool = True,
    ) -> Frame:
        """Return the mean of some frames' weights, as a `Frame` in memory.

        You can `load`, `restore`, `diff` or export the result like any other frame.

        Args:
            frames: A slice, a view, or a list of positions, labels and frames, which may be of
                other runs. By default, all.
            decay: A number from 0 to 1. Each frame counts this much times the next one.
            weights: In place of `decay`, a number for each frame. They are divided by their sum.
            progress: Whether to show a progress bar if the work takes over two seconds.

        Example:
            model = run.load(run.average(run[-3:]))
        """
        from trajstore.trajectory import averaging

        with self._history.holding_files():
            return averaging.mean_of(
                self._history.title, self._select(frames), decay, weights, progress
            )

    def pca(
        self, components: int = 2, names: Patterns = None, *, progress: bool = True
    ) -> "Projection":
        """Project the frames on their principal components, and return a `Projection`.

        The model need not fit in memory.

        Args:
            components: How many components to find, from 1 to 128.
            names: Patterns such as `"*/kernel"` that choose the weights. By default, all floats.
            progress: Whether to show a progress bar if the work takes over two seconds.
        """
        from trajstore._analysis.frame_list import FrameList
        from trajstore._analysis.pca import LANDMARKS, pca

        count = checks.whole_number(self._history.title, "components", components, 1, LANDMARKS)
        steps = pca(FrameList([(self._history, self._positions)]), count, names)
        with self._history.holding_files():
            return progress_bar.finish(steps, "pca", progress)

    def bisect(self, predicate: Callable[[Frame], Any]) -> Frame | None:
        """Find the first frame for which a condition holds, by binary search.

        Args:
            predicate: A function of a `Frame`. Once it is true, it must stay true for all later
                frames.

        Returns:
            That frame, or None if the condition does not hold for the last frame.

        Example:
            first = run.bisect(lambda frame: abs(frame["dense/kernel"]).max() > 10)
        """
        positions, frame = self._positions, self._history.frame
        at = bisect_left(positions, True, key=lambda one: bool(predicate(Frame(frame(one)))))
        return Frame(frame(positions[at])) if at < len(positions) else None

    def doctor(self, *, progress: bool = True, effective: bool = False) -> "Diagnosis":
        """Look for signs that training went wrong, and return them as a `Diagnosis`.

        Args:
            progress: Whether to show a progress bar if the work takes over two seconds.
            effective: Whether to take the weights that the model computes with, as `diff` can. That
                reads every frame.
        """
        from trajstore._analysis.doctor.examiner import examine
        from trajstore._analysis.stats import readings

        history = self._history
        with self._history.holding_files():
            frames = readings(history, self._positions, None, progress, effective)
            return examine(history, frames)

    def load(
        self,
        frame: FrameKey = -1,
        extra_classes: ExtraClasses = None,
        *,
        safe_mode: bool = True,
        compile: bool = True,
        state: bool = False,
        part: str | None = None,
    ) -> Any:
        """Rebuild the Keras model as it was at a frame, and return it.

        To fill a model that you have built, of any framework, use `restore`.

        Args:
            frame: A position, a label, a tag or a `Frame`.
            extra_classes: The model's custom classes and functions, as a list or a dict by name.
            safe_mode: Whether to refuse to run code that the archive holds, such as a pickled
                class. Pass False only for an archive that you trust.
            compile: Whether to compile the model as it was compiled in training.
            state: Whether to bring back the optimizer and the random state too.
            part: The name of one model in a frame that has several, or of a submodel.

        Example:
            predictions = run.load(-1).predict(x)
        """
        from trajstore._frameworks.replay import LoadOptions, Player

        options = LoadOptions(extra_classes, safe_mode, compile, part, state)
        return Player(options).show(self._stored(frame))

    def restore(
        self,
        target: Any,
        frame: FrameKey = -1,
        *,
        state: bool = False,
        strict: bool = True,
        part: str | None = None,
        rename: Callable[[str], str | None] | None = None,
        cast: bool = False,
        assign: bool = False,
    ) -> Any:
        """Put a frame's values into a model, or into anything else that `append` takes.

        Args:
            target: What to fill. Models and tensors are changed in place.
            frame: A position, a label, a tag or a `Frame`.
            state: Whether to look in the state files too, and to bring back a Keras model's
                optimizer and random state.
            strict: Whether to raise, and change nothing, if any tensor does not fit. With False,
                the tensors that do fit are restored.
            part: The name of one model, submodel or submodule of the frame to restore from.
            rename: A function from a stored name to the target's, or to None to leave it out.
            cast: Whether to convert the values to the target's dtypes.
            assign: Whether to give a PyTorch module new tensors, as one on the meta device needs.

        Returns:
            The target, or a new tree if it holds immutable values such as JAX arrays. With
            `strict=False`, a `Leftovers` that holds this and lists what did not fit.

        Example:
            run.restore(model, run.best("val_loss"))
        """
        if rename is not None and not callable(rename):
            raise UsageTypeError(
                f"{self._history.title}: `rename` is a function of a name, found {rename!r:.80}."
            )
        options = {"state": state, "strict": strict, "rename": rename, "cast": cast}

        def restore(stored: StoredFrame, before_changing: Callable[[], None]) -> Any:
            from trajstore._frameworks.restore import Restorer

            restorer = Restorer(
                target, part, assign=assign, before_changing=before_changing, **options
            )
            leftovers = restorer.restore(with_state(stored) if state else stored)
            return leftovers.restored if strict else leftovers

        return self._restore(lambda: self._stored(frame), restore)

    def _restore(self, choose: Callable[[], StoredFrame], restore: Callable[..., Any]) -> Any:
        return restore(choose(), lambda: None)

    def replay(
        self,
        frames: Selection = None,
        model: Any = None,
        *,
        extra_classes: ExtraClasses = None,
        safe_mode: bool = True,
        compile: bool = True,
        state: bool = False,
        part: str | None = None,
    ) -> Iterator[tuple[Frame, Any]]:
        """Yield `(frame, model)` for each frame, with the frame's weights put into one model.

        Args:
            frames: A slice, a view, or a list of positions, labels and frames. By default, all.
            model: The model to fill. By default one is rebuilt, as by `load`.
            extra_classes: The model's custom classes and functions, as a list or a dict by name.
            safe_mode: Whether to refuse to run code that the archive holds, such as a pickled
                class. Pass False only for an archive that you trust.
            compile: Whether to compile the model as it was compiled in training.
            state: Whether to bring back the optimizer and the random state too.
            part: The name of one model in a frame that has several, or of a submodel.

        Example:
            for frame, model in run.replay():
                print(frame.label, model(x[:1]))
        """
        from trajstore._frameworks.replay import LoadOptions, replay

        options = LoadOptions(extra_classes, safe_mode, compile, part, state)
        max_memory = self._history.location.max_memory
        shown = replay(map(unwrap, self._select(frames)), model, options, max_memory)
        return ((Frame(frame), one) for frame, one in shown)

    def map(
        self,
        fn: Callable[..., Any],
        frames: Selection = None,
        *,
        executor: Any = None,
        with_model: bool = False,
        extra_classes: ExtraClasses = None,
        safe_mode: bool = True,
        compile: bool = True,
        part: str | None = None,
        ray_options: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[Any]:
        """Call a function for each frame, and return a list of the results in order.

        Args:
            fn: The function. It is called as `fn(frame)`.
            frames: A slice, a view, or a list of positions, labels and frames. By default, all.
            executor: Where the calls run: None for this thread, "threads", "processes", "ray", or
                any `concurrent.futures.Executor`.
            with_model: Whether to call `fn(frame, model)` instead. Each worker builds one model as
                `load` does and reuses it, so `fn` must not train it.
            extra_classes: The model's custom classes and functions, as a list or a dict by name.
            safe_mode: Whether to refuse to run code that the archive holds, such as a pickled
                class. Pass False only for an archive that you trust.
            compile: Whether to compile the model as it was compiled in training.
            part: The name of one model in a frame that has several, or of a submodel.
            ray_options: The options of each Ray task, such as `{"num_gpus": 1}`.
            progress: Whether to show a progress bar if the work takes over two seconds.

        Example:
            peaks = run.map(lambda frame: frame["dense/kernel"].max(), executor="threads")
        """
        from trajstore.trajectory.map.jobs import MapJob
        from trajstore.trajectory.map.mapping import map_frames

        if not callable(fn):
            raise UsageTypeError(f"{self._history.title}: expected a function, found {fn!r:.80}.")
        view, options = self._view(frames), None
        if with_model:
            from trajstore._frameworks.replay import LoadOptions

            options = LoadOptions(extra_classes, safe_mode, compile, part)
        job = MapJob(view._history, fn, options)
        return map_frames(job, view._positions, executor, ray_options, progress)

    def to_dataset(self, names: Patterns = None, frames: Selection = None) -> Any:
        """Return a `tf.data.Dataset` with a dict of tensors for each frame.

        Args:
            names: Patterns that choose among the weights and extras. By default, all weights.
            frames: A slice, a view, or a list of positions, labels and frames. By default, all.
        """
        from trajstore.trajectory.datasets import to_dataset

        view = self._view(frames)
        return to_dataset(view._history, view._positions, names)

    def __repr__(self) -> str:
        state = "closed" if self._history.closed else text.plural(len(self), "frame")
        return text.printable(f"<{type(self).__name__} {self._history.title}: {state}>")

    def _repr_html_(self) -> str | None:
        if self._history.closed:
            return None
        positions, ends = self._positions, display.ENDS
        shown = [*positions[:ends], *positions[ends:][-ends:]]
        infos = [(position, self._history.group.info(position)) for position in shown]
        return display.frames_html(self._history.title, len(positions), infos)


class View(NamedTuple):
    """What inner code needs of some frames: their group, and their positions in it."""

    history: History
    positions: Sequence[int]

    def infos(self) -> list[FrameInfo]:
        positions, group = self.positions, self.history.group
        if len(positions) < 64:
            return [group.info(position) for position in positions]
        first = min(positions)
        infos = group.infos(first)
        return [infos[position - first] for position in positions]

    def logged(self) -> list[logs.Logged]:
        """Return these frames' moments, and for a whole run those without a frame among them."""
        group = self.history.group
        if self.positions == range(len(group)):
            return logs.of_group(group)
        return list(map(logs.of_frame, self.infos()))


def _position_in(serials: Sequence[int], serial: int) -> int | None:
    at = bisect_left(serials, serial)
    return at if at < len(serials) and serials[at] == serial else None


def _is_there(frame: StoredFrame) -> bool:
    try:
        return not frame.info.may_move or bool(frame.reader)
    except DroppedError:
        return False
    except DamageError:  # it is reported when its values are asked for
        return True


def view_of(frames: Frames) -> View:
    return View(frames._history, frames._positions)


def _is_many(which: Any) -> bool:
    scalar = isinstance(which, str | bytes | Frame) or getattr(which, "ndim", None) == 0
    return isinstance(which, Iterable) and not scalar
