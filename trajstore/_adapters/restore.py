"""Putting a frame into live objects. Everything is checked and decoded before anything changes."""

from typing import Any

from trajstore._adapters.binding import Binding, escape, join
from trajstore._adapters.keras import flavor, foreign
from trajstore._adapters.keras.structure import Structure
from trajstore._adapters.tree import Walk
from trajstore._base import text
from trajstore._base.records import (
    ASSET,
    EXTRA,
    STATE,
    TF_CHECKPOINT,
    WEIGHT,
    ModelPart,
    TensorSpec,
)
from trajstore._history.frame import Frame
from trajstore.errors import ModelError, NotFoundError


def find_part(frame: Frame, part: str | None) -> ModelPart | None:
    """The frame's model of that name; without a name, its only one, or None if it has none."""
    models = {model.key: model for model in frame._contents.models()}
    if part is None and len(models) <= 1:
        return next(iter(models.values()), None)
    for key in (part, escape(part)):
        if key in models and part is not None:
            return models[key]
    wanted = "choose one with `part=`" if part is None else f"none is called {part!r}"
    found = text.listing(key for key in models if key)
    raise NotFoundError(f"{frame._title} holds these named models: {found}; {wanted}.")


class Restorer:
    """Puts frames into one target, which it walks only once."""

    def __init__(self, target: Any, part: str | None) -> None:
        self._target, self._part = target, part
        self._walks: dict[str, Walk] = {}

    def restore(self, frame: Frame) -> None:
        target, part, prefix = self._target, self._part, ""
        if flavor.is_layer(target) and frame._contents.schema.tree == TF_CHECKPOINT:
            foreign.load_through_file(frame, Structure(target), part)
            return
        if flavor.is_layer(target):
            model = find_part(frame, part)
            prefix = model.key if model else ""
        elif part is not None:
            prefix = "/".join(map(escape, part.split("/")))
        if prefix not in self._walks:
            self._walks[prefix] = Walk.of(frame._title, target, key=prefix)
        assign(self._walks[prefix], frame, prefix)


def restore(target: Any, frame: Frame, part: str | None = None) -> None:
    Restorer(target, part).restore(frame)


def assign(walk: Walk, frame: Frame, prefix: str) -> None:
    specs = frame._contents.schema.tensors
    stored = {
        (spec.role, spec.key): slot
        for slot, spec in enumerate(specs)
        if spec.role != EXTRA and (not prefix or spec.key.startswith(f"{prefix}/"))
    }
    if model := walk.models.get(""):
        if foreign.load_through_file(frame, model, None):
            return
        if (by_position := foreign.positional_keys(frame, model)) is not None:
            stored = {(WEIGHT, key): slot for key, slot in by_position.items()}
    pairs: list[tuple[Binding, int]] = []
    problems: dict[str, list[str]] = {}
    absent = [one for one in walk.bindings if (one.role, one.key) not in stored]
    tied = _tied_keys(frame) if absent else {}
    for one in walk.bindings:
        slot = stored.get((one.role, one.key), stored.get((one.role, tied.get(one.key, ""))))
        if slot is None:
            if one.role != ASSET:
                problems.setdefault("Not in the frame", []).append(one.name)
        elif misfit := _misfit(one, specs[slot]):
            problems.setdefault("Not alike", []).append(f"{specs[slot].name}: {misfit}")
        else:
            pairs.append((one, slot))
    wanted = {(one.role, one.key) for one in walk.bindings}
    roles = {WEIGHT} | ({STATE} & {one.role for one in walk.bindings})
    roles |= {ASSET} if walk.models else set()
    for key, slot in stored.items():
        if key not in wanted and key[0] in roles:
            problems.setdefault("Not in the target", []).append(specs[slot].name)
    if problems:
        raise _error(frame, walk, problems)
    arrays = frame._contents.read([slot for _, slot in pairs])
    for (one, _), array in zip(pairs, arrays, strict=True):
        assert one.write
        one.write(array)
    for model in walk.models.values():
        model.finalize()


def _tied_keys(frame: Frame) -> dict[str, str]:
    """Keras can rebuild a layer that two submodels share as two; both then get its values."""
    return {
        join(model.key, second): join(model.key, first)
        for model in frame._contents.models()
        if model.description
        for second, first in model.description.details.get("tied", {}).items()
    }


def _misfit(one: Binding, spec: TensorSpec) -> str | None:
    if one.write is None:
        return "the target cannot be changed in place"
    if one.shape is not None and (
        len(one.shape) != len(spec.shape)
        or any(size not in (None, own) for size, own in zip(one.shape, spec.shape, strict=True))
    ):
        return f"shape {spec.shape} in the frame, {one.shape} in the target"
    if one.dtype not in (None, spec.dtype):
        return f"{spec.dtype} in the frame, {one.dtype} in the target"
    return None


def _error(frame: Frame, walk: Walk, problems: dict[str, list[str]]) -> ModelError:
    details = " ".join(f"{kind}: {text.listing(names)}." for kind, names in problems.items())
    if any(not layer.built for model in walk.models.values() for layer in model.layers):
        details += " The model is not fully built: call it on a batch first."
    return ModelError(f"{frame._title} does not fit the target, which is unchanged. {details}")
