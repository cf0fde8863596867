"""The KerasTuner trial that is running, and `group=AUTO`, which gives it a group of its own."""

import enum
import inspect
from dataclasses import dataclass
from typing import Any

from trajstore.errors import UsageError


class Auto(enum.Enum):  # an enum, since a tuner copies its callbacks
    AUTO = "AUTO"

    def __repr__(self) -> str:
        return "trajstore.AUTO"


AUTO = Auto.AUTO


@dataclass(frozen=True)
class Trial:
    name: str
    values: dict[str, Any]  # its hyperparameters


def current() -> Trial | None:
    """A tuner tells callbacks nothing of the trial, but the functions that called us have it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("run_trial", "_run_and_update_trial"):
            trial, execution = frame.f_locals.get("trial"), frame.f_locals.get("execution")
            if trial is not None and type(trial).__module__.startswith("keras_tuner"):
                again = f".{execution}" if isinstance(execution, int) and execution else ""
                return Trial(f"trial_{trial.trial_id}{again}", dict(trial.hyperparameters.values))
        frame = frame.f_back
    return None


def refuse_replacing_all(name: str, group: str | Auto | None) -> None:
    """Call this before a group is started anew."""
    if group is AUTO and current() is None:
        raise UsageError(
            f"{name}: outside a trial, group=AUTO is the unnamed group, and starting that anew "
            "would replace all trials. Append instead, or name a group."
        )


def group_name(group: str | Auto | None) -> str | None:
    """Outside a trial, AUTO is the unnamed group."""
    if not isinstance(group, Auto):
        return group
    return trial.name if (trial := current()) else None
