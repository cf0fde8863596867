"""Matching the weights of an .h5 file to those of a model.

The file lists the weights of each of `model.layers` with the trainable ones first, so their order
depends on what was frozen. Names decide where they can. Keras's own, such as `dense_7`, differ from
process to process, and tell only the order in which the layers were made.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from trajstore._base import text, types
from trajstore._formats import keras_configs
from trajstore._frameworks.keras.structure import Structure
from trajstore._history.stored import StoredFrame


class _Weight(NamedTuple):
    place: Any  # a slot of the frame, or a key of the model
    layer: int  # which of `model.layers` has it
    steps: tuple[str, ...]  # of its name
    shape: tuple[int | None, ...]


_Weights = list[_Weight]
_Pair = tuple[_Weight, _Weight]


def match(frame: StoredFrame, model: Structure, keys: list[list[str]]) -> dict[str, int]:
    """Return the frame's slot for each of a model's `keys`.

    The keys are grouped by layer in an .h5 file's order, and are as many as the frame's weights.
    """
    specs = frame.schema.tensors
    places = sorted((types.layer_place(specs[slot].key), slot) for slot in frame.slots.values())
    stored = [
        _Weight(slot, layer, _steps(specs[slot].name), specs[slot].shape)
        for (layer, _), slot in places
    ]
    bindings = {one.key: one for one in model.bindings}
    own = [
        _Weight(key, i, _steps(bindings[key].name), bindings[key].shape or ())
        for i, layer in enumerate(keys)
        for key in layer
    ]
    matcher = _Matcher(frame, model)
    found = {ours.place: theirs.place for theirs, ours in matcher.pairs(stored, own)}
    if matcher.unsure:
        text.warn(
            f"{frame.title}: names do not tell which of {text.listing(matcher.unsure)} is which "
            "of the model's, and their order in an .h5 file depends on what was frozen. They "
            "are taken in the likeliest order. To be sure, name the layers as in the file."
        )
    return found


class _Matcher:
    def __init__(self, frame: StoredFrame, model: Structure) -> None:
        self.unsure: list[str] = []
        self._kinds = {type(one).__name__.replace("_", "").lower() for one in model.layers}
        self._kinds |= {"model", "functional"}
        self._leaves = _leaves(frame)
        # As if nothing were frozen.
        layered = (key for layer in model.by_layer("keras 2") for key in layer)
        self._order = {key: i for i, key in enumerate(layered)}

    def pairs(self, stored: _Weights, own: _Weights) -> Iterator[_Pair]:
        found = _unique(stored, own, self._given_name)
        yield from found
        stored, own = _left(stored, own, found)
        # Two layers of the file never swap places through freezing.
        theirs, ours = (list(_by(side, lambda w: w.layer).values()) for side in (stored, own))
        if list(map(len, theirs)) != list(map(len, ours)):
            theirs, ours = [stored], [own]
        for both in zip(theirs, ours, strict=True):
            yield from self._within_layer(*both)

    def _plain(self, step: str) -> str:
        letters = re.sub(r"^(forward|backward)_|_\d+$", "", step).replace("_", "")
        return re.sub(r"_\d+$", "", step) if letters in self._kinds else step

    def _is_automatic(self, step: str) -> bool:
        return self._plain(f"{self._plain(step)}_1") == self._plain(step)

    def _given_name(self, weight: _Weight) -> Hashable:
        named = len(weight.steps) > 1 and not self._is_automatic(weight.steps[-2])
        return weight.steps[-2:] if named else None

    def _tail(self, depth: int) -> Callable[[_Weight], Hashable]:
        return lambda weight: tuple(map(self._plain, weight.steps[-depth:]))

    def _within_layer(self, stored: _Weights, own: _Weights, depth: int = 1) -> Iterator[_Pair]:
        """Pair weights by ever longer endings of their names, for as long as both sides agree."""
        tail = self._tail(depth)
        longest = max((len(weight.steps) for weight in stored), default=0)
        if depth <= longest and Counter(map(tail, stored)) == Counter(map(tail, own)):
            ours = _by(own, tail)
            for name, theirs in _by(stored, tail).items():
                yield from self._within_layer(theirs, ours[name], depth + 1)
        elif found := self._by_outer_names(stored, own):
            yield from found
            yield from self._in_order(*_left(stored, own, found))
        else:
            yield from self._in_order(stored, own)

    def _by_outer_names(self, stored: _Weights, own: _Weights) -> list[_Pair]:
        """Pair weights by the user-given names of their outer layers that both sides have.

        A file may name fewer of the layers around a weight than the model does.
        """
        theirs, ours = ({step for w in side for step in w.steps[:-1]} for side in (stored, own))
        everywhere = {step for step in ours if all(step in weight.steps for weight in own)}
        given = {step for step in (theirs & ours) - everywhere if not self._is_automatic(step)}

        def name(weight: _Weight) -> Hashable:
            steps = tuple(step for step in weight.steps[:-1] if step in given)
            return (*steps, weight.steps[-1]) if steps else None

        return _unique(stored, own, name)

    def _in_order(self, stored: _Weights, own: _Weights) -> Iterator[_Pair]:
        if len({weight.steps[:-1] for weight in own}) == 1 and len(own) == len(_by(own, _last)):
            yield from zip(stored, own, strict=True)  # one layer's
            return
        layered = sorted(own, key=lambda weight: self._order.get(weight.place, len(self._order)))
        leaves = {self._leaf(weight) for weight in stored}
        if -1 not in leaves and len(leaves) == len(_by(own, lambda weight: weight.steps[:-1])):
            yield from zip(sorted(stored, key=self._leaf), layered, strict=True)
            return
        theirs, ours = (_by(side, lambda weight: weight.shape) for side in (stored, own))
        if Counter(w.shape for w in stored) != Counter(w.shape for w in own):
            yield from zip(stored, own, strict=True)  # `restore` says what does not fit
            return
        for shape, alike in theirs.items():
            yield from self._by_age(alike, ours[shape], [w for w in layered if w.shape == shape])

    def _by_age(self, stored: _Weights, own: _Weights, layered: _Weights) -> Iterator[_Pair]:
        """Pair weights of one shape by the order in which their layers were made."""
        ages = [[self._age(weight) for weight in side] for side in (stored, own)]
        sure = len(stored) == 1
        if all(len(set(side)) == len(stored) for side in ages):
            by_age = dict(zip(*(sorted(s, key=self._age) for s in (stored, own)), strict=True))
            chosen = [by_age[weight] for weight in stored]
            # The file's order agrees, with the model frozen as it is or not at all.
            sure, own = chosen in (own, layered), chosen
        if not sure:
            self.unsure += ["/".join(weight.steps) for weight in stored]
        yield from zip(stored, own, strict=True)

    def _age(self, weight: _Weight) -> tuple[int, ...]:
        steps = [step for step in weight.steps[-2::-1] if self._is_automatic(step)]
        return tuple(int(n[1]) if (n := re.search(r"_(\d{1,18})$", s)) else 0 for s in steps)

    def _leaf(self, weight: _Weight) -> int:
        return next((self._leaves[step] for step in weight.steps[:-1] if step in self._leaves), -1)


def _leaves(frame: StoredFrame) -> dict[str, int]:
    """Return the position of each of the file's innermost layers whose name is unique."""
    models = frame.reader.models()
    config = models[0].description.config if models and models[0].description else None
    names = []
    waiting = [json.loads(config)] if config else []
    while waiting:
        arguments = keras_configs.arguments(node) if isinstance(node := waiting.pop(), dict) else {}
        if isinstance(arguments.get("layers"), list):
            waiting += reversed(arguments["layers"])
        else:
            names.append(str(arguments.get("name")))
    counts = Counter(names)
    return {name: i for i, name in enumerate(names) if counts[name] == 1}


def _steps(name: str) -> tuple[str, ...]:
    return tuple(re.sub(r"#\d+$", "", name).split("/"))


def _last(weight: _Weight) -> str:
    return weight.steps[-1]


def _by(weights: _Weights, mark: Callable[[_Weight], Hashable]) -> dict[Hashable, _Weights]:
    found = defaultdict(list)
    for weight in weights:
        found[mark(weight)].append(weight)
    return dict(found)


def _unique(stored: _Weights, own: _Weights, name: Callable[[_Weight], Hashable]) -> list[_Pair]:
    ours = _by(own, name)
    return [
        (theirs[0], ours[one][0])
        for one, theirs in _by(stored, name).items()
        if one is not None and len(theirs) == len(ours.get(one, ())) == 1
    ]


def _left(stored: _Weights, own: _Weights, found: list[_Pair]) -> tuple[_Weights, _Weights]:
    theirs, ours = ({pair[side] for pair in found} for side in (0, 1))
    return [w for w in stored if w not in theirs], [w for w in own if w not in ours]
