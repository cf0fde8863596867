"""The `log_history` of Hugging Face's Trainer."""

from collections.abc import Mapping, Sequence
from typing import Any

from trajstore._frameworks.logs import numbers

_NOT_METRICS = ("step", "epoch")


def metrics_at(history: Sequence[Mapping[str, Any]], step: int) -> dict[str, float]:
    """Return the metrics logged at `step`, which must be the latest, without the run's summary."""
    found: dict[str, Any] = {}
    for row in reversed(history):
        if row.get("step") != step:
            break
        found = {} if "train_runtime" in row else {**row, **found}
    return numbers({name: value for name, value in found.items() if name not in _NOT_METRICS})
