"""Putting a frame into live objects. Everything is checked and decoded before anything changes."""

from typing import Any

from trajstore._adapters import parts
from trajstore._adapters.binding import escape
from trajstore._adapters.keras import imported, state, which_keras
from trajstore._adapters.keras.structure import Structure
from trajstore._adapters.matching import Leftovers, Matching
from trajstore._adapters.tree import Walk
from trajstore._base import text
from trajstore._base.types import STATE, TF_CHECKPOINT, WEIGHT, ModelPart
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError, NotFoundError


def find_part(frame: StoredFrame, part: str | None) -> ModelPart | None:
    """The frame's model of that name; without a name, its only one, or None if it has none."""
    models = {model.key: model for model in frame.reader.models()}
    if part is None and len(models) <= 1:
        return next(iter(models.values()), None)
    for key in (part, escape(part)):
        if key in models and part is not None:
            return models[key]
    wanted = "choose one with `part=`" if part is None else f"none is called {part!r}"
    found = text.listing(key for key in models if key)
    raise NotFoundError(f"{frame.title} holds these named models: {found}; {wanted}.")


class Restorer:
    """Puts frames into one target, which it walks only once."""

    def __init__(
        self, target: Any, part: str | None = None, *, state: bool = False, strict: bool = True
    ) -> None:
        self._target, self._part, self._state, self._strict = target, part, state, strict
        self._walks: dict[str, Walk] = {}

    def restore(self, frame: StoredFrame) -> Leftovers:
        target, is_model = self._target, which_keras.is_layer(self._target)
        if is_model and frame.schema.tree == TF_CHECKPOINT:
            imported.load_through_file(frame, Structure(target), self._part)
            return Leftovers(restored=target)
        if self._part is not None:
            prefix = parts.locate(frame, self._part, lambda: _weight_keys(frame, target))
        else:
            prefix = (model.key if (model := find_part(frame, None)) else "") if is_model else ""
        if prefix not in self._walks:
            if self._state:
                for key, one in Walk(frame.title, target, key=prefix).models.items():
                    state.build_optimizers(one.root, frame.of_role(STATE), key)
            self._walks[prefix] = Walk(frame.title, target, key=prefix, with_state=self._state)
        return assign(self._walks[prefix], frame, prefix, self._strict)


def _weight_keys(frame: StoredFrame, target: Any) -> list[str]:
    return [one.key for one in Walk(frame.title, target).bindings if one.role == WEIGHT]


def assign(walk: Walk, frame: StoredFrame, prefix: str, strict: bool = True) -> Leftovers:
    if "" in walk.models and imported.load_through_file(frame, walk.models[""], None):
        return Leftovers(restored=walk.result())
    matching = Matching(walk, frame, prefix, strict)
    if strict and matching.leftovers:
        raise _error(frame, walk, matching.leftovers)
    arrays = frame.reader.read([slot for _, slot in matching.pairs])
    bundled = [frame.reader.read(list(slots.values())) for _, slots in matching.bundles]
    for (one, _), array in zip(matching.pairs, arrays, strict=True):
        assert one.write
        one.write(array)
    for (bundle, slots), values in zip(matching.bundles, bundled, strict=True):
        bundle.write(dict(zip(slots, values, strict=True)))
    for model in walk.models.values():
        model.finalize()
    matching.leftovers.restored = walk.result()
    return matching.leftovers


def _error(frame: StoredFrame, walk: Walk, left: Leftovers) -> ModelError:
    problems = {
        "Not alike": [f"{name}: {how}" for name, how in left.mismatched.items()],
        "Not in the frame": left.missing,
        "Not in the target": left.unexpected,
    }
    details = " ".join(
        f"{kind}: {text.listing(names)}." for kind, names in problems.items() if names
    )
    if any(not layer.built for model in walk.models.values() for layer in model.layers):
        details += " The model is not fully built: call it on a batch first."
    return ModelError(
        f"{frame.title} does not fit the target, which is unchanged. {details} "
        "With strict=False, what matches is restored."
    )
