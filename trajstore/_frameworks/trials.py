"""The trial of a search that is running, and `group=AUTO`, which gives it a group of its own."""

import enum
import sys
from dataclasses import dataclass
from typing import Any

from trajstore._base import stack
from trajstore._base.types import checksum
from trajstore.errors import UsageError


class Auto(enum.Enum):  # an enum, since a tuner copies its callbacks
    """Pass `group=trajstore.AUTO` to give each trial of a search a group of its own.

    It knows KerasTuner, Optuna and Hugging Face's `Trainer.hyperparameter_search`. Outside a
    trial, it means the unnamed group.
    """

    AUTO = "AUTO"

    def __repr__(self) -> str:
        return "trajstore.AUTO"


AUTO = Auto.AUTO


@dataclass(frozen=True)
class Trial:
    name: str
    values: dict[str, Any]  # its hyperparameters


def current() -> Trial | None:
    """Find the running trial among our callers, since a tuner tells callbacks nothing of it."""
    return of_keras_tuner() or _of_optuna() or _of_trainer()


def _of_optuna() -> Trial | None:
    if (optuna := sys.modules.get("optuna")) is None or not hasattr(optuna, "Trial"):
        return None
    for frame in stack.callers():
        variables: dict[str, Any] = dict(frame.f_locals)
        for trial in (variables.get("trial", ...), *variables.values()):
            # A variable may outlast its trial, as in a notebook.
            if type(trial) is optuna.Trial and _is_running(optuna, trial):
                return Trial(f"trial_{trial.number}", dict(trial.params))
    return None


def _is_running(optuna: Any, trial: Any) -> bool:
    running = trial.study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.RUNNING])
    return any(one.number == trial.number for one in running)


def _of_trainer() -> Trial | None:
    """Find a trial that Trainer was given as plain values, which have no number."""
    for frame in stack.callers():
        is_trainers = frame.f_globals.get("__name__") == "transformers.trainer"
        if is_trainers and isinstance(values := frame.f_locals.get("trial"), dict):
            digest = checksum(repr(sorted(values.items())).encode())
            return Trial(f"trial_{digest >> 32:08x}", dict(values))
    return None


def of_keras_tuner() -> Trial | None:
    for frame in stack.callers():
        if frame.f_code.co_name in ("run_trial", "_run_and_update_trial"):
            trial, execution = frame.f_locals.get("trial"), frame.f_locals.get("execution")
            if trial is not None and type(trial).__module__.startswith("keras_tuner"):
                again = f".{execution}" if isinstance(execution, int) and execution else ""
                return Trial(f"trial_{trial.trial_id}{again}", dict(trial.hyperparameters.values))
    return None


def refuse_replacing_all(name: str, group: str | Auto | None) -> None:
    """Refuse to start AUTO's group anew outside a trial."""
    if group is AUTO and current() is None:
        raise UsageError(
            f"{name}: outside a trial, group=AUTO is the unnamed group, and starting that anew "
            "would replace all trials. Append instead, or name a group."
        )


def group_name(group: str | Auto | None) -> str | None:
    """Return the name that `group` stands for. Outside a trial, AUTO is the unnamed group."""
    if not isinstance(group, Auto):
        return group
    return trial.name if (trial := current()) else None
