"""`State`, the mark for a part of a source that is training state."""

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class State:
    """Marks a part of what you append as training state, such as an optax state.

    State is stored exactly, and left out of `diff`, `stats` and `average`. Optimizers, schedulers,
    scalers and generators need no mark. `restore` returns the bare value in place of the mark.

    Args:
        value: The part to mark.

    Example:
        with trajstore.Trajectory("new.tar", "w") as run:
            run.append({"params": np.ones(3), "momentum": trajstore.State(np.zeros(3))})
    """

    value: Any
