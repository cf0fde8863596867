"""The KerasTuner trial that is running, and `group=AUTO`, which gives it a group of its own."""

import enum
from dataclasses import dataclass
from typing import Any

from trajstore._base import stack
from trajstore.errors import UsageError


class Auto(enum.Enum):  # an enum, since a tuner copies its callbacks
    """Pass `group=trajstore.AUTO` to give each KerasTuner trial a group of its own.

    Outside a trial, it means the unnamed group.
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
