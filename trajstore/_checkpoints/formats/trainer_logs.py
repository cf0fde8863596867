"""The `log_history` of Hugging Face's Trainer."""

from collections.abc import Mapping, Sequence
from typing import Any

from trajstore._frameworks.logs import numbers

_NOT_METRICS = ("step", "epoch")
_OF_TRAINING = ("loss", "grad_norm", "learning_rate")


def metrics_at(history: Sequence[Mapping[str, Any]], step: int) -> dict[str, float]:
    """Return the metrics logged at `step`, which must be the latest, without the run's summary."""
    found: dict[str, Any] = {}
    for row in reversed(history):
        if row.get("step") != step:
            break
        found = {} if "train_runtime" in row else {**row, **found}
    return numbers({name: value for name, value in found.items() if name not in _NOT_METRICS})


def learned(history: Sequence[Mapping[str, Any]]) -> dict[tuple[int, str], float]:
    """Return what training itself has logged, by step and name. It tells one run from another."""
    return {
        (row["step"], name): value
        for row in reversed(history)
        for name, value in numbers({name: row.get(name) for name in _OF_TRAINING}).items()
        if isinstance(row.get("step"), int)
    }
