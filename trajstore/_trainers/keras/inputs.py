"""Bringing a fit's input to where it stood, as far as its kind allows."""

from collections.abc import Mapping
from typing import Any

from trajstore._base import text
from trajstore._frameworks import randomness
from trajstore._frameworks.keras import which_keras
from trajstore._trainers.keras import random_states
from trajstore._trainers.keras.pipelines import Pipeline
from trajstore._trainers.keras.place import FitPosition
from trajstore._trainers.keras.running import RunningFit

# Seconds of training. Reading a pipeline's earlier epochs again can take as long as they did.
LONGEST_REPLAY = 120.0


def order(fit: RunningFit | None) -> int | None:
    """Return what Keras shuffles the next epoch's arrays by, in releases that keep that."""
    return getattr(fit and fit.adapter, "_epoch", None)


def set_order(fit: RunningFit | None, value: int | None) -> None:
    if fit and value is not None and order(fit) is not None:
        fit.adapter._epoch = value


def has_only_its_own_epochs(model: Any, fit: RunningFit) -> bool:
    """Whether reading another fit's epochs first would use up the batches of this one."""
    is_keras_2 = which_keras.name_of(which_keras.package_of(model)) == which_keras.KERAS_2
    is_in_order = not fit.argument("shuffle") and fit.argument("steps_per_epoch") is None
    return is_keras_2 and fit.has_arrays and not is_in_order


def needs_replay(
    title: str, fit: RunningFit, pipeline: Pipeline | None, place: FitPosition, is_over: bool
) -> bool:
    """Whether to read the earlier epochs' batches again. If not, does what is quick instead."""
    passed, whole_passes = place.epochs_read, fit.argument("steps_per_epoch") is None
    if passed <= 0:
        return False
    if fit.has_arrays:  # which Keras reads anew in every fit
        known_order = not fit.argument("shuffle") or order(fit) is not None
        return not is_over and not (whole_passes and known_order)
    is_short, reason = place.seconds <= LONGEST_REPLAY, None
    if pipeline and place.input:
        pipeline.go_to_validation(place.input)
    if is_short and not (pipeline and place.input and not place.input["inexact"]):
        return True
    if pipeline and place.input and place.input["iterators"]:
        reason = pipeline.go_to(place.input)
    else:
        reason = "nothing is stored of where it stood, should it be random or endless"
        if whole_passes and place.steps and hasattr(fit.feed, "_enumerate_iterator"):
            for _ in range(passed):  # making an iterator is what moves tf.data's shuffling on
                for _step in fit.feed._enumerate_iterator():
                    pass
    if reason and not is_over:
        epochs = text.plural(passed, "epoch")
        too_many = (
            "" if is_short else f" The batches of the {epochs} before are too many to read again."
        )
        text.warn_inexact(
            f"{title}: the input pipeline may not go on with the batches that an unbroken fit "
            f"would get: {reason}.{too_many}"
        )
    return False


def check_draws(title: str, before: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Warn if a replayed pipeline drew other random numbers than it drew the first time."""
    now = randomness.current()
    drawn = random_states.changed(before, now).keys() & {"python", "numpy"} & expected.keys()
    if shared := drawn & random_states.changed(expected, now).keys():
        text.warn_inexact(
            f"{title}: the input pipeline shares the global random state of "
            f"{text.listing(sorted(shared))} with other code, so it may not go on in the order "
            "of an unbroken fit. Give it a generator of its own."
        )
