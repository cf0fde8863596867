"""Refusing to resume a run with another model, other data, or settings that would be ignored."""

import contextlib
import enum
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trajstore._base import text
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk
from trajstore._history import attachments
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._trainers import runs
from trajstore._trainers.counts import is_after_training
from trajstore._trainers.setups import run_setup, settings, weights
from trajstore._trainers.setups.run_setup import Changes, RunSetup
from trajstore._trainers.setups.weights import Samples
from trajstore.errors import BaseModelError, UsageError

_FOUND = {"config", "peft_config", "training_arguments"}
_FOUND |= {"hyper_parameters", "datamodule_hyper_parameters"}


class Ending(enum.Enum):
    """How a loop has ended."""

    ERROR = enum.auto()
    LEFT = enum.auto()  # perhaps before it was done
    FINISHED = enum.auto()
    STOPPED_EARLY = enum.auto()  # for a reason that is not stored, so that it would train on


@dataclass
class _Trained:
    """What this process knows of a run that it has trained or resumed."""

    models: list["weakref.ref[Any]"]
    start: Samples
    ending: Ending = Ending.ERROR
    end: Samples = field(default_factory=dict)
    overridden: Mapping[str, Any] = field(default_factory=dict)  # as the loop left them


_trained: dict[str, _Trained] = {}  # by `RunSetup.run`


@dataclass(frozen=True)
class StoredRun:
    """The run that a script is about to resume."""

    title: str  # of the frame
    setup: RunSetup
    # Opens the frame, which takes time. It is called only before a refusal.
    opened: Callable[[], contextlib.AbstractContextManager[StoredFrame]] | None
    is_chosen: bool = False  # whether the script names that very frame
    overridden: Callable[[], Mapping[str, Any]] = dict  # gives their values at that frame
    is_followed: Callable[[], bool] = bool  # whether another group was begun after it had ended


def setup_without_a_record(history: History, frame: StoredFrame) -> RunSetup:
    """Work out how a run of format 2 was set up, from its metadata and its first frame."""
    metadata = attachments.metadata_of_group(history.archive, history.group_name)
    setup = settings.of_hyperparameters(
        {key: one for key, one in metadata.items() if key in _FOUND}
    )
    infos, first = history.group.infos(), {}
    if infos and not is_after_training(infos[at := runs.start_of_last(history)]):
        first = weights.of_frame(history.frame(at))
    return replace(setup, weights=first, run=frame.info.id)


class SetupCheck:
    """One loop's setup, from before anything is restored until the loop ends."""

    def __init__(self, title: str, source: Any, setup: RunSetup, rank: int, way_out: str) -> None:
        """`way_out` says how to train without resuming, as a clause for a message."""
        self._title, self._rank, self._way_out = title, rank, way_out
        walk = Walk(title, source, is_target=True)
        self.setup = replace(
            setup, weights=weights.sample(walk), numpy_random=settings.numpy_random()
        )
        self._models = _models_in(walk)
        self._trained = _Trained(_weak_references(self._models), self.setup.weights)
        self.stored: StoredRun | None = None
        self._is_restored: bool | None = None
        self._changes: Changes | None = None  # once the run has been taken up
        self._ignored: list[str] = []
        self._before: _Trained | None = None

    def add(self, **parts: Mapping[str, Any]) -> None:
        """Add to parts of the setup what is known only now."""
        joined = {name: {**getattr(self.setup, name), **new} for name, new in parts.items()}
        self.setup = replace(self.setup, **joined)  # type: ignore[arg-type]

    # What has changed

    @property
    def _earlier(self) -> _Trained | None:
        if self._changes is not None:  # by now this loop may have taken that one's place
            return self._before
        return _trained.get(self.stored.setup.run) if self.stored else None

    def _is_same_model(self) -> bool:
        """Whether this process has trained the run with this model, and not reset it since."""
        if (earlier := self._earlier) is None:
            return False
        if weights.comparable(earlier.end, self._trained.start):
            moved = weights.distance(earlier.start, earlier.end)
            if moved or not self._models:
                return weights.distance(earlier.end, self._trained.start) <= moved / 2
        return any(known() is model for known in earlier.models for model in self._models)

    def is_second_model(self) -> bool:
        """Whether another model has ended this run in this process, as the fold before would."""
        earlier = self._earlier
        has_ended = earlier is not None and earlier.ending is not Ending.ERROR
        is_chosen = self.stored is not None and self.stored.is_chosen
        return has_ended and not is_chosen and not self._is_same_model()

    def _has_restored_weights(self, stored: StoredRun) -> bool:
        """Whether the script has itself given the model the weights of the frame to resume from."""
        if self._is_restored is None:
            self._is_restored = True  # where the frame is gone, nothing tells otherwise
            if stored.opened:
                found = {}
                # If the frame's base has changed, the script cannot have read the frame either.
                with stored.opened() as frame, contextlib.suppress(BaseModelError):
                    found = weights.of_frame(frame, list(self.setup.weights))
                self._is_restored = bool(found) and not weights.differing(found, self.setup.weights)
        return self._is_restored

    def changes(self) -> Changes:
        assert self.stored
        if self._changes is not None:
            return self._changes
        stored, new = self.stored, self.setup
        if self._rank:  # the stored setup is rank 0's, and each rank may have its own seed and data
            new = RunSetup(new.model, new.overridden, ranks=new.ranks)
        if self._is_same_model():  # training has changed it
            new = replace(new, model={}, notes={}, weights={})
        found = run_setup.compare(stored.setup, new, trusts_data=stored.is_chosen)
        but_weights = run_setup.compare(
            stored.setup, replace(new, weights={}), trusts_data=stored.is_chosen
        )
        if found != but_weights and self._has_restored_weights(stored):
            found = but_weights
        if stored.setup.ranks == new.ranks:
            found.certain += self._overridden(stored)
        return found

    def _overridden(self, stored: StoredRun) -> list[str]:
        """Describe the settings that the script has changed, and the state would change back."""
        own = self.setup.overridden
        if not (found := run_setup.differences(stored.setup.overridden, own)):
            return []
        later = [stored.overridden()]
        if (earlier := self._earlier) is not None and self._is_same_model():
            later.append(earlier.overridden)
        return [
            f"{sentence}, which the stored state would undo"
            for name, sentence in found.items()
            if not any(name in values and values[name] == own[name] for values in later)
        ]

    # Deciding

    def refuse_other_run(self, *, is_over: bool = False, is_nearly_over: bool = False) -> None:
        """Raise if resuming would hand this script another's run.

        It `is_over` if nothing is left to train, and `is_nearly_over` if as little is left as a
        fold with a few more examples would have.
        """
        if (stored := self.stored) is None:
            return
        changes, earlier = self.changes(), self._earlier
        if changes.certain:
            raise self._refusal(f"is of another run: {run_setup.listed(changes.certain)}")
        if is_over and changes.uncertain and not self._may_skip(stored, changes):
            unseeded = (
                " (as in a script that draws them without a seed)" if changes.possible else ""
            )
            raise self._refusal(
                f"ends a run that is finished, but {run_setup.listed(changes.uncertain)}"
                f"{unseeded}. This script would get that run's result without training"
            )
        if earlier is None or not self.is_second_model():
            return
        starts_anew = bool(weights.differing(earlier.start, self._trained.start))
        is_next_fold = earlier.ending is Ending.STOPPED_EARLY or (
            earlier.ending is Ending.FINISHED and starts_anew and is_nearly_over
        )
        if is_over or changes.possible or (is_next_fold and not self.setup.data):
            _trained[stored.setup.run] = earlier
            raise self._refusal(
                "ends a run that another model has just trained in this process, and this model "
                "would get that one's result",
                "go on with the model that was trained, or in a new process",
            )

    @staticmethod
    def _may_skip(stored: StoredRun, changes: Changes) -> bool:
        """Whether a finished run may be taken up in spite of these changes."""
        # An unseeded script that was stopped in a later stage must still get there.
        may_be_chance = changes.uncertain == changes.possible
        return stored.is_chosen or (may_be_chance and stored.is_followed())

    def _refusal(self, reason: str, to_resume: str = "change the script back") -> UsageError:
        assert self.stored
        return UsageError(
            f"{self.stored.title} {reason}. Nothing stored has changed. For a new run, give it a "
            f"`group` of its own, or {self._way_out}, which sets the stored run aside. To resume, "
            f"{to_resume}. `Trajectory.restore` gives the stored weights, to use or to train on."
        )

    def begin(self) -> None:
        """Take up the stored run, if there is one, with the changes that were found."""
        if (stored := self.stored) is not None:
            self._before, self._ignored = self._earlier, self._overridden(stored)
            self._changes = self.changes()
            self.setup = stored.setup.continued_as(self.setup, self._changes.values)

    def announce(self, *, is_over: bool) -> None:
        """Say in one line where the run goes on, and warn of what makes it differ from there."""
        if (stored := self.stored) is not None and not self._rank:
            say_resumed(stored.title, self.changes(), is_over=is_over)
            if not is_over:
                warn_of_changes(stored.title, self.changes())
            elif not stored.is_chosen:
                warn_of_skipping(stored.title, self.changes())
            if self._ignored:
                text.warn_inexact(
                    f"{stored.title}: the number of processes has changed, and with it settings "
                    f"that keep their stored values: {run_setup.listed(self._ignored)}."
                )
        _trained[self.setup.run] = self._trained

    def end(self, ending: Ending, source: Any, overridden: Mapping[str, Any] | None = None) -> None:
        self._trained.ending, self._trained.overridden = ending, overridden or {}
        if ending is not Ending.ERROR:
            self._trained.end = weights.sample(Walk(self._title, source, is_target=True))


def _weak_references(values: list[Any]) -> list["weakref.ref[Any]"]:
    return [weakref.ref(one) for one in values if type(one).__weakrefoffset__]


def _models_in(walk: Walk) -> list[Any]:
    modules = [one.of.plain for one in walk.receivers if isinstance(one.of, TorchModule)]
    arrays = [one.value for one in walk.bindings[:1] if one.value is not None]
    return [
        *modules,
        *(one.root for one in walk.models.values()),
        *walk.nnx_objects.values(),
        *arrays,
    ]


def say_resumed(title: str, changes: Changes, *, is_over: bool) -> None:
    if is_over:
        text.tell(
            f"{title} is restored. It is the end of its training, so nothing is left to train."
        )
    else:
        noted = f", although {run_setup.listed(changes.noted)}" if changes.noted else ""
        text.tell(f"{title} is restored, and training resumes from it{noted}.")


def warn_of_skipping(title: str, changes: Changes) -> None:
    if other := changes.uncertain:
        text.warn(
            f"{title} ends a fit that is skipped, since the script went on to a later one. But "
            f"{run_setup.listed(other)}. If this is another run, give it its own `group`."
        )


def warn_of_changes(title: str, changes: Changes) -> None:
    if said := [*changes.possible, *changes.effective]:
        text.warn_inexact(
            f"{title}: the run goes on, but not as it began: {run_setup.listed(said)}. Its next "
            "frames record that. For a new run, choose another `group`."
        )
