"""All of a fit that is not its model: its place, its `History`, its callbacks and its data."""

import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trajstore._base import text
from trajstore._base.containers import map_leaves
from trajstore._base.types import FIT, FrameInfo
from trajstore._frameworks import packed_values, randomness
from trajstore._frameworks.keras import state as keras_state
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.keras.structure import Structure
from trajstore._frameworks.registry import to_array
from trajstore._history.stored import StoredFrame
from trajstore._trainers import internals
from trajstore._trainers.keras import (
    branching,
    fitting,
    identity,
    inputs,
    random_states,
    running,
    side_effects,
)
from trajstore._trainers.keras import internals as keras_internals
from trajstore._trainers.keras.loose_variables import LooseVariables
from trajstore._trainers.keras.other_callbacks import OtherCallbacks
from trajstore._trainers.keras.pipelines import Pipeline
from trajstore._trainers.keras.place import FitPosition
from trajstore._trainers.keras.skipping import Skipper
from trajstore.errors import UsageError

# The optimizers of fits that were skipped with their weights alone.
_without_state: "weakref.WeakSet[Any]" = weakref.WeakSet()


class FitProgress:
    def __init__(
        self, title: str, logger: Any, fit: running.RunningFit | None, *, resumes: bool = True
    ) -> None:
        """Follow a fit. Unless it `resumes`, that serves only a branch, of it or from another."""
        self._title, self._logger, self.fit, self.resumes = title, logger, fit, resumes
        identity.forget(fit)
        self._others = OtherCallbacks(title, logger, fit, resumes=resumes) if fit else None
        self._pipeline: Pipeline | None = None
        self._random_on_arrival: Mapping[str, Any] | None = None  # while batches are read again
        self.place = FitPosition()
        self._skipper: Skipper | None = None
        self._at_epoch_begin: Callable[[], None] | None = None
        self._outcome: Mapping[str, Any] | None = None
        self._restores_random = True
        self._problem: str | None = None  # why this release of Keras cannot resume
        self._next_epoch: float | None = None  # until a resumed fit is there; inf if it is over
        self._input_is_of: int | None = None  # the epoch for which the input was put in place
        self.has_begun = False

    def begin(self, steps: int | None) -> None:
        self.has_begun, self._clock = True, time.monotonic()
        first = int((self.fit and self.fit.argument("initial_epoch")) or 0)
        self._first_random = randomness.current()
        self.place = FitPosition(first, first, steps=steps, random={"fit": self._first_random})
        self._first_settings = side_effects.settings(self._logger.model)
        self._note_order()
        self._problem = keras_internals.problem(self._logger.model, self.fit)
        self._pipeline = Pipeline.of(self._logger.model, self.fit)
        holders = self._others.without_own_state() if self._others else {}
        self._variables = LooseVariables(holders, self._logger.model)
        if self._others:
            self._others.begin()
        elif self.resumes:
            text.warn(
                f"{self._title}: cannot find the fit's other callbacks, so a resumed fit will "
                "start them afresh. Pass the logger to `fit`, or call it through a CallbackList."
            )

    def check_resumable(self) -> None:
        """Raise if this release of Keras lacks a name that resuming needs."""
        if self._problem:
            raise internals.cannot_resume(self._title, self._problem)

    def start_afresh(self) -> None:
        if self._problem and self.resumes:
            internals.warn_of_no_resuming(self._title, self._problem)
        if self._others:
            self._others.start_afresh()
        if not _without_state.isdisjoint(self._optimizers()):
            _without_state.difference_update(self._optimizers())
            text.warn_inexact(
                f"{self._title}: this fit's optimizer starts afresh, since the state that an "
                "earlier, skipped fit left it with is not kept. Give each model its own `group`, "
                "or raise `keep_states`."
            )

    def _optimizers(self) -> list[Any]:
        return list(keras_state.optimizers(self._logger.model).values())

    def _checkpointers(self) -> list[Any]:
        return self._others.of_kind("ModelCheckpoint") if self._others else []

    def _check_epoch(self, epoch: int) -> None:
        """Raise unless the first epoch after resuming is the planned one."""
        planned, self._next_epoch = self._next_epoch, None
        leads = self.fit is None or vars(self.fit.listed).get("_trajstore_leader") == id(self)
        if leads and planned not in (None, epoch):
            wanted = "no epoch was left" if planned == math.inf else f"epoch {planned} was next"
            reason = f"{wanted}, but the fit is at epoch {epoch}"
            if self.fit and self.fit.is_keras_own:
                raise internals.cannot_resume(self._title, reason)
            raise UsageError(
                f"{self._title}: cannot resume: {reason}. For a loop of your own, use "
                "trajstore.Recorder, whose `range` leaves out the epochs that are done."
            )

    def epoch_began(self, epoch: int) -> None:
        self._check_epoch(epoch)
        if pending := self._at_epoch_begin:
            self._at_epoch_begin = None
            pending()
        else:
            self.place.epoch, self.place.batch, self.place.batches = epoch, -1, 0
            self.place.random["epoch"] = randomness.current()

    def epoch_ended(self, epoch: int, logs: Mapping[str, Any], is_last: bool) -> None:
        self.place.epoch, self.place.batch, self.place.logs = epoch + 1, None, logs
        self._note_order()
        if self._logger.when == "post_batch":  # its frames come when the input has moved on
            self._note_input(with_iterator=self.resumes)
        if is_last and self._others:
            self._others.before_the_end()

    def _note_order(self) -> None:
        self.place.order = inputs.order(self.fit)

    def _note_input(self, *, with_iterator: bool) -> None:
        if self._pipeline and self._random_on_arrival is None and self.place.epochs_read:
            self.place.input = self._pipeline.position(with_iterator=with_iterator)

    def release(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            pipeline.release()
        if self._skipper:
            self._skipper.stop()
        if self._others:
            self._others.release()

    def state(self) -> dict[str, np.ndarray]:
        model, in_epoch = self._logger.model, self.place.batch not in (None, -1)
        state = self._common_state(lasting=False) | {
            "history": self._history(),
            "settings": side_effects.changed_settings(self._first_settings, model),
            "metrics": list(map(to_array, fitting.metric_variables(model))) if in_epoch else [],
        }
        return packed_values.pack(state, to_array)

    def state_for_branches(self) -> dict[str, np.ndarray]:
        """Return what a branch needs of `state`, which is small enough for the archive."""
        return branching.pack(self._common_state(lasting=True))

    def _common_state(self, *, lasting: bool) -> dict[str, Any]:
        model, now = self._logger.model, time.monotonic()
        self.place.seconds, self._clock = self.place.seconds + now - self._clock, now
        self.place.stopped = bool(getattr(model, "stop_training", False))
        if self.place.batch in (None, -1) and self.place.epoch != self._input_is_of:
            self._note_input(with_iterator=not lasting)
        place = vars(self.place) | {"logs": _storable(self.place.logs)}
        if lasting and place["input"] and place["input"]["iterator"]:
            place["input"] = None
        return {
            "place": place,
            "callbacks": self._others and self._others.state(lasting=lasting),
            "random": self._random_on_arrival or randomness.current(),
            "variables": self._variables.state(model, lasting=lasting),
            "seed": which_keras.seed_of(model),
        }

    def outcome(self) -> dict[str, Any]:
        model = self._logger.model
        drawn = random_states.changed(self._first_random, randomness.current())
        self.place.seconds += time.monotonic() - self._clock
        self._note_input(with_iterator=False)
        place = {"logs": _storable(self.place.logs), "random": {}, "batch": None}
        state = {
            "place": vars(self.place) | place,
            "history": self._history(),
            "callbacks": self._others and self._others.state(lasting=True),
            "random": drawn,
            "settings": side_effects.changed_settings(self._first_settings, model),
            "checkpoints": side_effects.checkpoints(self._checkpointers()),
            "rates": identity.rates(model),
            "variables": self._variables.state(model, lasting=True),
        }
        stopped = getattr(model, "stop_training", False) or self.place.stopped
        return {"stopped": bool(stopped), "state": packed_values.encode(state, None, to_array)}

    def _history(self) -> dict[str, Any]:
        history = getattr(self._logger.model, "history", None)
        columns = _storable(getattr(history, "history", {}))
        return {"epochs": getattr(history, "epoch", []), "columns": columns}

    def go_on(
        self,
        frame: StoredFrame,
        done: Sequence[FrameInfo],
        restore_model: Callable[[], None],
        *,
        stopped: bool = False,
        own_random: bool = False,
    ) -> bool:
        """Go on from `frame`, which is restored already, and return whether training is left.

        With `own_random`, the stored random states are another worker's, and are left alone.
        """
        self._restores_random = not own_random
        exact = packed_values.unpack(frame.of_role(FIT), self._to_tensor)
        stored = exact or self._from_frames(frame, done, stopped)
        place, epochs = FitPosition.read(stored["place"]), self._logger.params.get("epochs") or 0
        if not exact and self._logger.when == "post_batch" and place.epoch > place.first:
            text.warn_inexact(
                f"{frame.title} has no state file, so the fit goes on with the next epoch."
            )
        if place.batch is not None and (place.steps != self.place.steps or not self._can_skip):
            place.batch, place.batches = -1, 0  # the epoch starts over
        is_over = place.epoch >= epochs or (place.stopped and place.batch is None)
        if self._others:
            self._others.go_on(stored["callbacks"], place.epoch)
        _without_state.difference_update(self._optimizers())
        model = self._logger.model
        # A traced step keeps the settings that it was traced with, whatever a callback does later.
        if (
            is_over
            or model.run_eagerly
            or which_keras.package_of(model).backend.backend() == "torch"
        ):
            side_effects.set_settings(model, stored.get("settings", {}))
        if not is_over:
            random_states.warn_if_unstored(self._title, model, self.fit)
        if place.batch is not None and not is_over:
            self._at_epoch_begin = lambda: self._go_on_in_epoch(stored, restore_model)
        self._take_up(stored, place, is_over=is_over)
        return not is_over

    def branch_from(self, parent: StoredFrame) -> None:
        """Go on as the parent's own fit did, if the model has its state and the script its seed."""
        model, first = self._logger.model, self.place.first
        if first >= (self._logger.params.get("epochs") or 0):
            return
        stored = branching.state_to_go_on_with(self._title, model, parent, self._to_tensor)
        if stored is None:
            return
        if self._problem:
            branching.warn_of_other_batches(self._title, parent)
            return
        then = FitPosition.read(stored["place"])
        if then.steps != self.place.steps:  # its data or its batch size is another
            return
        if first == then.epoch and self._others and stored["callbacks"]:
            self._others.load(stored["callbacks"], but=branching.NOT_INHERITED)
        own: dict[str, Any] = {"history": {"epochs": [], "columns": {}}, "callbacks": None}
        place = branching.place_after(self._title, model, self.fit, then, first)
        self._take_up(stored | own, place, is_over=False)

    def skip(
        self,
        frame: StoredFrame | None,
        done: Sequence[FrameInfo],
        outcome: Any,
        *,
        own_random: bool = False,
    ) -> None:
        """Skip a fit that has ended, and leave all as it did then, for the rest of its script."""
        self._restores_random = not own_random
        # Keras ends even a fit of no epochs by reading the optimizer's averages.
        keras_state.of_model(Structure(self._logger.model))
        last = None if frame is None else packed_values.unpack(frame.of_role(FIT), self._to_tensor)
        if frame is not None and frame.info.has_state:
            _without_state.difference_update(self._optimizers())
        else:
            _without_state.update(self._optimizers())
        if last and last["callbacks"] and self._others:
            self._others.load(last["callbacks"])  # it may have what was too large to keep
        if outcome is None:
            stored = self._from_frames(frame, done, False)
        else:
            stored = self._outcome = packed_values.decode(outcome["state"], {}, self._to_tensor)
        self._take_up(stored, FitPosition.read(stored["place"]), is_over=True)

    def end_skipped(self) -> None:
        """Undo what the other callbacks did when they saw the fit end for a second time."""
        if self._outcome:
            self._load(self._outcome)
            identity.set_rates(self._logger.model, self._outcome["rates"])
            side_effects.set_settings(self._logger.model, self._outcome["settings"])
            stored = self._outcome["checkpoints"]
            side_effects.check_checkpoints(self._title, stored, self._checkpointers())

    def _to_tensor(self, array: np.ndarray) -> Any:
        keras = which_keras.package_of(self._logger.model)
        if hasattr(keras, "ops"):
            return keras.ops.convert_to_tensor(array)
        return keras.backend.constant(array, array.dtype)

    @property
    def _can_skip(self) -> bool:
        return self.fit is not None and self.fit.feed is not None

    def _take_up(self, stored: Mapping[str, Any], place: FitPosition, *, is_over: bool) -> None:
        model, epochs = self._logger.model, self._logger.params.get("epochs") or 0
        fit, is_alike = self.fit, (place.first, place.steps) == (self.place.first, self.place.steps)
        # What is stored of the input is rank 0's.
        pipeline = self._pipeline if self._restores_random else None
        replays = bool(
            fit
            and self._can_skip
            and is_alike
            and inputs.needs_replay(self._title, fit, pipeline, place, is_over)
        )
        self._input_is_of = place.epoch
        if replays:
            self._random_on_arrival = stored["random"]
            self._restore_random(place.random.get("fit", {}))
        before = randomness.current()
        if (lacking := self._load(stored)) and not is_over:
            text.warn_inexact(
                f"{self._title}: the fit had changed the variables {text.listing(lacking)}, which "
                "are not there now. Make them when their callback is made."
            )
        self.place = place
        self._next_epoch, step = math.inf if is_over else place.epoch, fitting.optimizer_step(model)
        if fit:  # with two loggers, the later one says where the fit goes on
            vars(fit.listed)["_trajstore_leader"] = id(self)

        def arrive() -> None:
            if (found := fitting.optimizer_step(self._logger.model)) != step:
                reason = f"the fit has trained from step {step} to {found} while it was to skip"
                raise internals.cannot_resume(self._title, reason)
            if replays and fit and not (is_over or fit.has_arrays):
                at_start = stored["random"] if place.batch is None else place.random["epoch"]
                inputs.check_draws(self._title, before, at_start)
            inputs.set_order(fit, place.order)
            self._random_on_arrival = None
            self._restore_random(stored["random"])
            self._clock = time.monotonic()
            if is_over:
                model.stop_training = place.stopped or (replays and place.epoch < epochs)
                if self._others:
                    self._others.before_the_end()

        if replays and fit:
            fitting.start_at(model, place.first - place.inherited)
            self._skipper = Skipper(model, fit, place.logs)
            self._skipper.skip_epochs(min(place.epoch, epochs) - 1, arrive)
        else:
            fitting.start_at(model, epochs if is_over else place.epoch)
            arrive()

    def _restore_random(self, states: Mapping[str, Any]) -> None:
        if self._restores_random:
            randomness.restore(states)

    def _load(self, stored: Mapping[str, Any]) -> list[str]:
        """Load the history, callbacks and variables, and return the variables that are missing."""
        if (history := getattr(self._logger.model, "history", None)) is not None:
            history.epoch = list(stored["history"]["epochs"])
            history.history = {k: list(v) for k, v in stored["history"]["columns"].items()}
        if self._others and stored["callbacks"]:
            self._others.load(stored["callbacks"])
        return self._variables.load(self._logger.model, stored.get("variables", {}))

    def _go_on_in_epoch(self, stored: Mapping[str, Any], restore_model: Callable[[], None]) -> None:
        """Skip this epoch's finished batches, and undo what callbacks did as it began again."""
        place = self.place

        def arrive() -> None:
            restore_model()
            if place.batch != -1:
                variables = fitting.metric_variables(self._logger.model)
                for variable, value in zip(variables, stored["metrics"], strict=False):
                    variable.assign(value)
            self._load(stored)
            self._restore_random(stored["random"])
            self._logger.model.stop_training, self._clock = place.stopped, time.monotonic()

        if self.fit is None or place.batch is None or place.batch == -1:
            arrive()
        else:
            self._restore_random(place.random["epoch"])
            self._skipper = Skipper(self._logger.model, self.fit, place.logs)
            self._skipper.skip_batches(place.batch, arrive)

    def _from_frames(
        self, frame: StoredFrame | None, done: Sequence[FrameInfo], stopped: bool
    ) -> dict[str, Any]:
        """Make up a fit's state from its frames, where nothing else is stored, as in format 1."""
        last = None if frame is None else frame.info.fields.epoch
        first, order = self.place.first, self.place.order
        epochs = list(range(first, first if last is None else last + 1))
        rows = {one.fields.epoch: one.metrics for one in done if one.metrics}
        names = dict.fromkeys(name for epoch in epochs for name in rows.get(epoch, ()))
        schedulers = ("ReduceLROnPlateau", "LearningRateScheduler")
        if "lr" in names or not (self._others and self._others.of_kind(*schedulers)):
            names.pop("learning_rate", None)  # ours: Keras would add none for the later epochs
        columns = {k: [rows.get(epoch, {}).get(k, math.nan) for epoch in epochs] for k in names}
        times = [one.time for one in done if one.time] or [0.0]
        place = vars(self.place) | {
            "epoch": first + len(epochs),
            "seconds": times[-1] - times[0],
            "stopped": stopped,
            "order": None if order is None else order + len(epochs),
        }
        history = {"epochs": epochs, "columns": columns}
        return {"place": place, "history": history, "callbacks": None, "random": {}, "metrics": []}


def _storable(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Replace with None whatever in Keras's logs cannot be stored."""

    def item(value: Any) -> Any:
        try:
            packed_values.encode(value, None, to_array)
        except TypeError:
            return None
        return value

    return {name: map_leaves(item, value, (list,)) for name, value in logs.items()}
