"""Rebuilding a layer that stands at several places of a config as one layer.

Keras writes such a layer out once for each place, and its own marks of sharing get lost between
submodels. So the model is first built with copies, which tells each copy's keys; those that the
stored ties make one are then built once, and handed to Keras ready-made.
"""

import copy
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from trajstore._base import text
from trajstore._formats import keras_configs
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.keras.structure import Structure, outline
from trajstore.errors import ModelError

MARK = "shared_object_id"
_READY = "TrajstoreReadyLayer"
Deserialize = Callable[[Any, dict[str, Any]], Any]  # of a config, with more custom objects


class _Place(NamedTuple):
    node: dict[str, Any]
    look: str  # equal for all places of one layer
    models: tuple[int, ...]  # the configs of the models around it, outermost first


class Sharing:
    """The layers that one config may share. The object is false if nothing suggests any."""

    def __init__(self, config: Any, details: Mapping[str, Any], keras: Any) -> None:
        self._config, self._details = config, details
        self._tied = details.get("tied", {})
        self._counts_nodes = which_keras.name_of(keras) == which_keras.KERAS_3
        self._same_as = {
            one["path"]: one["same_as"] for one in details.get("layers", ()) if "same_as" in one
        }
        places = list(_places(config))
        looks = Counter(place.look for place in places)
        self._places = [place for place in places if looks[place.look] > 1]
        self._firsts = {id(place.node): id(place.node) for place in self._places}
        self._unite(lambda place: place.node.get(MARK))
        # Names are unique among a model's layers: a Sequential that has one twice repeats it.
        lists = (keras_configs.arguments(place.node).get("layers") for place in places)
        siblings = {id(one): id(all_) for all_ in lists if isinstance(all_, list) for one in all_}
        self._unite(lambda place: siblings.get(id(place.node)) if _is_named(place.node) else None)

    def __bool__(self) -> bool:
        marked = any(MARK in place.node for place in self._places)
        united = any(node != first for node, first in self._firsts.items())
        return bool(self._places and (marked or united or self._tied or self._same_as))

    def build(
        self,
        deserialize: Deserialize,
        complete: Callable[[Any], None],
        start_over: Callable[[], None],
    ) -> Any:
        """Build the model with each shared layer once, after a trial build if need be.

        `complete` builds the layers that Keras left unbuilt. `start_over` is called after a trial.
        """
        if "tied" not in self._details:  # another program's, so there are only Keras's marks
            self._mend_marks(lambda place: True)
            return self._assemble(deserialize, self._shared()).model
        before = dict(self._firsts)
        trial = self._assemble(deserialize, before)
        complete(trial.model)
        tensors = _tensors_by_layer(Structure(trial.model), self._tied)
        paths = {id(layer): self._same_as.get(path, path) for path, layer in outline(trial.model)}

        def layer_at(place: _Place) -> int:
            return id(trial.made.get(before[id(place.node)]))

        self._unite(lambda place: tensors.get(layer_at(place)))
        if self._same_as:
            self._unite(lambda place: paths.get(layer_at(place)))
        else:
            self._mend_marks(lambda place: layer_at(place) not in tensors)
        if self._shared() == before:
            return trial.model
        trial.forget()
        start_over()
        return self._assemble(deserialize, self._shared()).model

    def _shared(self) -> dict[int, int]:
        """Map each place of a shared layer to its first place.

        Mere namesakes are left to their models: built alone, their weights would share a path.
        """
        sizes = Counter(self._firsts.values())
        return {node: first for node, first in self._firsts.items() if sizes[first] > 1}

    def _assemble(self, deserialize: Deserialize, firsts: Mapping[int, int]) -> "_Assembly":
        return _Assembly(self._config, firsts, deserialize, self._counts_nodes)

    def _unite(self, mark: Callable[[_Place], Any]) -> None:
        seen: dict[Hashable, _Place] = {}
        for place in self._places:
            if (found := mark(place)) is not None:
                self._join(seen.setdefault((place.look, str(found)), place), place)

    def _join(self, a: _Place, b: _Place) -> None:
        kept, gone = self._firsts[id(a.node)], self._firsts[id(b.node)]
        if kept != gone:
            self._firsts = {k: kept if v == gone else v for k, v in self._firsts.items()}

    def _mend_marks(self, wanted: Callable[[_Place], bool]) -> None:
        """Join a shared layer's marked places with its first, which may lack the mark.

        It has none if its model was written before the second place was met.
        """
        unmarked, marked = defaultdict(list), defaultdict(list)
        earlier: dict[Hashable, list[_Place]] = {}
        for place in filter(wanted, self._places):
            if MARK not in place.node:
                unmarked[place.look].append(place)
                continue
            mark = (place.look, str(place.node[MARK]))
            marked[mark].append(place)
            earlier.setdefault(mark, list(unmarked[place.look]))
        for mark, (first, *later) in marked.items():
            has_first = later and set(first.models) <= set(later[0].models)
            if len(earlier[mark]) == 1 and not has_first:
                self._join(earlier[mark][0], first)


class _Assembly:
    """Builds a model from the inside out, making one layer for all places that share it."""

    def __init__(
        self, config: Any, firsts: Mapping[int, int], deserialize: Deserialize, counts_nodes: bool
    ) -> None:
        self._firsts, self._deserialize, self._counts_nodes = firsts, deserialize, counts_nodes
        self._ready: list[Any] = []
        self.made: dict[int, Any] = {}
        ready = self._ready

        class Ready:
            @classmethod
            def from_config(cls, config: dict[str, Any]) -> Any:
                return ready[config["number"]]

        self._classes = {_READY: Ready}
        self.model = self._make({name: self._rewrite(value) for name, value in config.items()})

    def forget(self) -> None:
        self.model = None
        self.made.clear()
        self._ready.clear()

    def _rewrite(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self._rewrite, value))
        if not isinstance(value, dict):
            return value
        first, count = self._firsts.get(id(value)), len(self._ready)
        if first is not None and first in self.made:
            return self._stand_in(value, self.made[first])
        node = {name: self._rewrite(item) for name, item in value.items() if name != MARK}
        if first is None and not (len(self._ready) > count and _may_be_layer(value)):
            return node
        if not which_keras.is_layer(layer := self._make(node)):
            return node
        if first is not None:
            self.made[first] = layer
        return self._stand_in(value, layer)

    def _stand_in(self, node: dict[str, Any], layer: Any) -> dict[str, Any]:
        self._ready.append(layer)
        kept: dict[str, Any] = {
            name: copy.deepcopy(node[name]) for name in ("name", "inbound_nodes") if name in node
        }
        if "module" in node:
            kept |= {"module": None, "registered_name": _READY}
        config = {"name": layer.name, "number": len(self._ready) - 1}
        return {**kept, "class_name": _READY, "config": config}

    def _make(self, node: dict[str, Any]) -> Any:
        node = copy.deepcopy(node)
        graph = keras_configs.arguments(node)
        if not (self._counts_nodes and "output_layers" in graph):
            return self._deserialize(node, self._classes)
        # A config numbers a layer's calls within one model; Keras 3 looks among all its calls.
        ready = [
            (one, self._ready[one["config"]["number"]])
            for one in graph["layers"]
            if one["class_name"] == _READY
        ]
        offsets = {one["name"]: len(layer._inbound_nodes) for one, layer in ready}
        calls = [offsets[one["name"]] + len(one["inbound_nodes"]) for one, _ in ready]
        shift_calls(graph, offsets)
        model = self._deserialize(node, self._classes)
        if calls != [len(layer._inbound_nodes) for _, layer in ready]:
            raise ValueError(f"the calls of {text.listing(offsets)} cannot be told apart")
        return model


def shift_calls(graph: dict[str, Any], offsets: Mapping[str, int]) -> None:
    """Edit a Functional's config so that the named layers' calls count from these offsets."""
    _shift([graph["output_layers"], *(one["inbound_nodes"] for one in graph["layers"])], offsets)


def _shift(value: Any, offsets: Mapping[str, int]) -> None:
    """Add its layer's offset to the call number of each [layer, call, output] in a value."""
    if isinstance(value, list) and [type(one) for one in value[:3]] == [str, int, int]:
        value[1] += offsets.get(value[0], 0)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _shift(item, offsets)


def _may_be_layer(node: dict[str, Any]) -> bool:
    if node.get("class_name") in (None, "InputLayer") or not isinstance(node.get("config"), dict):
        return False
    own = "inbound_nodes" in node or "build_config" in node or node.get("registered_name")
    return bool(own or {"trainable", "layers"} & node["config"].keys())


def _is_named(node: dict[str, Any]) -> bool:
    return "name" in node["config"]


def _places(value: Any, models: tuple[int, ...] = ()) -> Iterator[_Place]:
    if isinstance(value, dict):
        if _may_be_layer(value):
            look = json.dumps([value["class_name"], _unmarked(value["config"])], default=str)
            yield _Place(value, look, models)
            models = (*models, id(value)) if "layers" in value["config"] else models
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _places(item, models)


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unmarked(item) for name, item in value.items() if name != MARK}
    return [_unmarked(item) for item in value] if isinstance(value, list | tuple) else value


def _tensors_by_layer(model: Structure, tied: Mapping[str, str]) -> dict[int, list[str]]:
    """Return, for each layer that holds anything, the keys under which its tensors are stored."""
    below = defaultdict(list)
    for key in (*(one.key for one in model.bindings), *model.tied):
        steps = key.split("/")
        for depth in range(1, len(steps)):
            below["/".join(steps[:depth])].append(tied.get(key, key))
    return {id(layer): sorted(below[key]) for key, layer in model.holders.items() if key in below}


def check_ties(title: str, model: Structure, stored: Mapping[str, str]) -> None:
    """Raise unless the model ties exactly the tensors that `stored`, a `Structure.tied`, does."""
    apart, joined = [], []
    owners: dict[str, Any] = {}
    for one in model.bindings:
        if (owner := owners.setdefault(stored.get(one.key, one.key), one)) is not one:
            apart.append(f"{owner.name} and {one.name}")
    names = {one.key: one.name for one in model.bindings}
    for second, first in model.tied.items():
        if stored.get(second, second) != stored.get(first, first):
            joined.append(f"{names[first]} and the tensor at {second}")
    problems = {"One when stored, but two now": apart, "Two when stored, but one now": joined}
    if apart or joined:
        found = " ".join(
            f"{kind}: {text.listing(ones)}." for kind, ones in problems.items() if ones
        )
        raise ModelError(
            f"{title}: the rebuilt model does not share its weights as the stored one did, so it "
            f"would train differently. {found} Build the model yourself and call "
            "`restore(model, frame)`."
        )
