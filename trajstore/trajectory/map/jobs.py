"""The worker's side: one reader and one model, kept from task to task."""

import os
import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base.types import Snapshot
from trajstore._history.history import History
from trajstore._history.memory import InMemory
from trajstore._history.stored import StoredFrame
from trajstore.trajectory.frame import Frame

if TYPE_CHECKING:
    from trajstore._frameworks.replay import LoadOptions

# Keras names its layers from counters that all threads share.
_building = threading.Lock()


@dataclass(frozen=True)
class Task:
    frames: Sequence[tuple[int, str]]  # ascending positions, each with its frame's id
    decoded: Sequence[np.ndarray] | None = None  # every slot of its one frame, if that was done


@dataclass
class MapJob:
    history: History
    function: Callable[..., Any]
    options: "LoadOptions | None"  # None if the function takes no model
    id: str = field(default_factory=lambda: os.urandom(8).hex())

    def __post_init__(self) -> None:
        self._own = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return MapJob, (self.history, self.function, self.options, self.id)

    def run(self, task: Task) -> list[Any]:
        own = vars(self._own)
        if "history" not in own:
            own["history"] = self.history.independent_reader()
        return [self._call(own["history"].expected(*one), task) for one in task.frames]

    def _call(self, frame: StoredFrame, task: Task) -> Any:
        if task.decoded is not None:
            stored, slots = frame.reader, range(len(task.decoded))
            snapshot = Snapshot(stored.schema, tuple(task.decoded), stored.models())
            frame.reader = InMemory(snapshot, stored.metadata, [*map(stored.bound, slots)])
        try:
            if self.options is None:
                return self.function(Frame(frame))
            return self.function(Frame(frame), self._model(frame, self.options))
        except Exception as error:
            if hasattr(error, "add_note"):
                error.add_note(f"In `map`, at {frame.title}.")
            raise

    def _model(self, frame: StoredFrame, options: "LoadOptions") -> Any:
        own = vars(self._own)
        if "player" in own:
            return own["player"].show(frame)
        with _building:
            from trajstore._frameworks.replay import Player

            return own.setdefault("player", Player(options)).show(frame)


_last: dict[str, MapJob] = {}


def run_pickled(job_id: str, pickled: bytes, task: Task) -> list[Any]:
    """Run a task in a worker process, which keeps its latest job so as to unpickle it once."""
    if (job := _last.get(job_id)) is None:
        _last.clear()
        job = _last[job_id] = pickle.loads(pickled)
    return job.run(task)
