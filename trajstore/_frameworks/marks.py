"""`State`, the mark for a part of a source that is training state."""

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class State:
    """Marks any part of a source as training state, such as an optax state.

    State is stored exactly, and left out of `diff`, `stats` and `average`. Optimizers, schedulers,
    scalers and generators need no mark. What `restore` returns has the bare value in its place.
    """

    value: Any
