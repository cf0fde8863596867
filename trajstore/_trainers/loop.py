"""All that the recorder asks of a framework's training loop."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from trajstore._base.fields import FrameFields
from trajstore._base.types import Snapshot


class Loop(Protocol):
    def snapshot(self, with_state: bool) -> Snapshot: ...

    def logs(self) -> dict[str, float]:
        """The latest metrics, as the loop reported them."""

    def metrics(self) -> dict[str, float]:
        """Those to store, which may take longer to get."""

    def fields(self, with_metrics: bool) -> FrameFields:
        """What the loop knows of this moment, such as its epoch and step."""

    def probe(self) -> object:
        """A cheap value that differs if the weights were swapped."""

    def stopped_early(self) -> bool: ...

    def fit_state(self) -> Mapping[str, np.ndarray]:
        """What resuming needs beside the snapshot, such as the state of other callbacks."""

    def outcome(self) -> Any:
        """JSON for a script that skips this fit once it has ended, or None."""
