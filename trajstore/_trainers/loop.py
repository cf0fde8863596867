"""The hooks through which a session looks into a trainer's loop."""

import abc
import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._base.fields import FrameFields
from trajstore._base.types import Snapshot
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.tree import Walk


class Loop(abc.ABC):
    """A running fit. A trainer must supply the first four hooks; the rest have defaults."""

    @abc.abstractmethod
    def snapshot(self, with_state: bool) -> Snapshot:
        """Copy the weights, and the training state if that is asked for."""

    @abc.abstractmethod
    def logs(self) -> dict[str, float]:
        """Return the latest metrics, as the loop reported them."""

    @abc.abstractmethod
    def fields(self, with_metrics: bool) -> FrameFields:
        """Return what the loop knows of this moment, such as its epoch and step."""

    @abc.abstractmethod
    def probe(self) -> object:
        """Return a cheap value that differs if the weights were swapped."""

    def metrics(self) -> dict[str, float]:
        """Return the metrics to store, which may take longer to get than `logs`."""
        return self.logs()

    def stopped_early(self) -> bool:
        return False

    def fit_state(self) -> Mapping[str, np.ndarray]:
        """Return what resuming needs beside the snapshot, such as other callbacks' state."""
        return {}

    def outcome(self) -> Any:
        """Return JSON for a script that skips this fit once it has ended, or None."""
        return None

    # The hooks below are called on every rank, so they may make collective calls.

    def collect_metrics(self) -> None:
        """Get the metrics ready, when the period offers a frame."""
        return None

    def collected_state(self, topic: str) -> contextlib.AbstractContextManager[None]:
        """Hold every rank's training state while a frame is stored. `topic` names that frame."""
        return contextlib.nullcontext()

    def bind(self, with_state: bool) -> tuple[Walk, list[Binding]]:
        """Find this rank's tensors. Only a loop that can be sharded needs this."""
        raise NotImplementedError
