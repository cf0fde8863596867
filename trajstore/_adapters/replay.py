"""Models from frames: one rebuilt, or one that is taken through many."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trajstore._adapters import restore
from trajstore._adapters.keras import budget, rebuild, structure, training
from trajstore._adapters.keras.resolve import Resolver
from trajstore._adapters.tree import Walk
from trajstore._base.types import ModelPart
from trajstore._history.state_files import with_state
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError, UsageError


@dataclass(frozen=True)
class LoadOptions:
    extra_classes: Mapping[str, Any] | Iterable[Any] | None = None
    safe_mode: bool = True
    compile: bool = True
    part: str | None = None
    state: bool = False


class Player:
    """Holds one model, and builds another only where a frame's architecture differs."""

    def __init__(self, options: LoadOptions) -> None:
        self._options = options
        self._resolver = Resolver(options.extra_classes, options.safe_mode)
        self._part: ModelPart | None = None
        self._model: Any = None

    def show(self, frame: StoredFrame) -> Any:
        if self._options.state:
            if not self._options.compile:
                raise UsageError(
                    f"{frame.title}: state=True needs the optimizer: leave compile on."
                )
            frame = with_state(frame)
        part, before = restore.find_part(frame, self._options.part), self._part
        if part is None or part.description is None:
            raise ModelError(
                f"{frame.title} has weights but no model. Read them with `get_weights`, or build "
                "the model yourself and call `restore(model, frame)`."
            )
        self._part = None
        if before is None or (before.description, before.key) != (part.description, part.key):
            self._budget = budget.of_frame(frame.schema.tensors, part)
            self._model = rebuild.build(frame.title, part.description, self._resolver, self._budget)
            self._walk, before = Walk(frame.title, self._model, key=part.key), None
        restore.assign(self._walk, frame, part.key)
        if before is None or (before.frozen, before.training) != (part.frozen, part.training):
            structure.freeze(self._walk.models[part.key], part.frozen)
            if self._options.compile and part.training:
                training.compile_model(
                    frame.title, self._model, part.training, self._resolver, self._budget
                )
        if self._options.compile:
            training.set_learning_rate(self._model, frame.info.metrics.get("learning_rate"))
        if self._options.state:
            restore.Restorer(self._model, part.key or None, state=True).restore(frame)
        self._part = part
        return self._model


def replay(
    frames: Iterable[StoredFrame], model: Any, options: LoadOptions
) -> Iterator[tuple[StoredFrame, Any]]:
    player, restorer = Player(options), restore.Restorer(model, options.part, state=options.state)
    for frame in frames:
        if model is None:
            yield frame, player.show(frame)
        else:
            restorer.restore(with_state(frame) if options.state else frame)
            yield frame, model
