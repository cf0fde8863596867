"""Rebuilding a model from a frame, or taking one model through many frames."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trajstore._base import memory_use
from trajstore._base.keys import below, escape
from trajstore._base.types import Description, ModelPart
from trajstore._frameworks import parts, restore
from trajstore._frameworks.keras import budget, rebuild, sharing, structure, submodels, training
from trajstore._frameworks.keras.resolve import Resolver
from trajstore._frameworks.patching import PatchingRestorer
from trajstore._frameworks.tree import Walk
from trajstore._history.state_files.reading import with_state
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError, UsageError


@dataclass(frozen=True)
class LoadOptions:
    extra_classes: Mapping[str, Any] | Iterable[Any] | None = None
    safe_mode: bool = True
    compile: bool = True
    part: str | None = None
    state: bool = False
    share: bool = True  # False gives each place of a shared layer a copy, where the config allows


class Player:
    """Holds one model, and builds another only where a frame's architecture differs."""

    def __init__(self, options: LoadOptions) -> None:
        self._options = options
        self._resolver = Resolver(options.extra_classes, options.safe_mode)
        self._part: ModelPart | None = None
        self._model: Any = None
        self._key = ""

    def show(self, frame: StoredFrame) -> Any:
        if self._options.state:
            if not self._options.compile:
                raise UsageError(
                    f"{frame.title}: state=True needs the optimizer: leave compile on."
                )
            frame = with_state(frame)
        (part, inner), before = self._choose(frame), self._part
        if part is None or part.description is None:
            raise ModelError(
                f"{frame.title} has weights but no model. Read them with `get_weights`, or build "
                "the model yourself and call `restore(model, frame)`."
            )
        self._part, key = None, part.key if inner is None else inner
        if before is None or (before.description, self._key) != (part.description, key):
            self._build(frame, part, part.description, key)
            before = None
        restore.assign(self._walk, frame, parts.Part(key))
        if before is None or (before.frozen, before.training) != (part.frozen, part.training):
            structure.freeze(self._walk.models[key], part.frozen)
            if self._options.compile and part.training:
                training.compile_model(
                    frame.title,
                    self._model,
                    part.training,
                    self._resolver,
                    self._budget,
                    for_state=self._options.state,
                )
        if self._options.compile:
            training.set_learning_rate(self._model, frame.info.metrics.get("learning_rate"))
        if self._options.state:
            restore.Restorer(self._model, part.key or None, state=True).restore(frame)
        self._part = part
        return self._model

    def _choose(self, frame: StoredFrame) -> tuple[ModelPart | None, str | None]:
        """Return the model to build, and the key of the submodel within it if one is wanted."""
        name, models = self._options.part, frame.reader.models()
        if name is None or not models or any(one.key in (name, escape(name)) for one in models):
            return restore.find_part(frame, name), None
        key = parts.locate(frame, name)
        whole = next((one for one in models if below(key, one.key) is not None), None)
        if whole is None or whole.key == key:
            return whole or restore.find_part(frame, name), None
        if self._options.state:
            raise UsageError(
                f"{frame.title}: the training state is the whole model's, and {name!r} is a "
                "submodel. Leave out `part` or `state`."
            )
        return submodels.narrow(frame, whole, key, name), key

    def _build(
        self, frame: StoredFrame, part: ModelPart, description: Description, key: str
    ) -> None:
        whole = next(one for one in frame.reader.models() if below(key, one.key) is not None)
        self._budget = budget.of_frame(frame.schema.tensors, whole)
        share = self._options.share
        model = rebuild.build(frame.title, description, self._resolver, self._budget, share)
        if key != part.key:
            model = submodels.pick(frame.title, model, below(key, part.key) or "")
        self._model, self._key, self._walk = model, key, Walk(frame.title, model, key=key)
        if share and "tied" in description.details:
            sharing.check_ties(frame.title, self._walk.models[key], parts.ties_within(frame, key))


def replay(
    frames: Iterable[StoredFrame], model: Any, options: LoadOptions, max_memory: int | None
) -> Iterator[tuple[StoredFrame, Any]]:
    if model is None:
        player = Player(options)
        yield from ((frame, player.show(frame)) for frame in frames)
        return

    def room(held: int) -> int:
        return memory_use.Allowance.of(max_memory, held).for_values

    how: dict[str, Any] = {"part": options.part, "state": options.state}
    # A frame that cannot be read must leave the model as it was. Patching can go back only to an
    # earlier frame, so the first is decoded before anything changes.
    first, patching = restore.Restorer(model, **how), PatchingRestorer(model, room, **how)
    for number, frame in enumerate(frames):
        whole = with_state(frame) if options.state else frame
        if number:
            yield frame, patching.restore(whole)
        else:
            restored = first.restore(whole).restored
            patching.note_holding(whole)
            yield frame, restored
