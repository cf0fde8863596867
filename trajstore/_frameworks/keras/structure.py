"""A model's tensors, each keyed by its place in the tree of layers.

Layer names change from process to process, and `model.weights` is reordered by freezing, so a key
uses neither. A step is an attribute's name where the class is the user's, else a position among the
children that hold anything; Keras's own attribute names change between its versions.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from trajstore._base.keys import escape, join
from trajstore._base.types import WEIGHT
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.keras import assets, which_keras
from trajstore._frameworks.registry import bind


def children(layer: Any) -> list[Any]:
    listed = layer.layers if which_keras.inherits(layer, "Functional", "Sequential") else []
    tracked = layer._flatten_layers(include_self=False, recursive=False)
    unique = {id(child): child for child in (*listed, *tracked)}
    return [
        child
        for child in unique.values()
        if which_keras.is_layer(child) and not which_keras.inherits(child, "InputLayer")
    ]


def outline(layer: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield every layer with its path of positions, parents first.

    The caller may build a layer before its children are listed.
    """
    yield path, layer
    above = (*above, id(layer))
    for i, child in enumerate(children(layer)):
        if id(child) not in above:
            yield from outline(child, join(path, str(i)), above)


def repeated_calls(layer: Any) -> list[Any]:
    """Return a Sequential's layers in calling order if it calls one twice, else an empty list."""
    if not which_keras.inherits(layer, "Sequential"):
        return []
    if hasattr(layer, "_trainable_variables"):
        called = list(layer._layers)
    elif nodes := getattr(layer, "_nodes_by_depth", None):  # Keras 2, with a known input
        called = [node.layer for depth in sorted(nodes, reverse=True) for node in nodes[depth]]
    else:
        called = [one for one in layer._self_tracked_trackables if which_keras.is_layer(one)]
    return called if len(set(map(id, called))) < len(called) else []


def _own_variables(layer: Any) -> list[Any]:
    if hasattr(layer, "_trainable_variables"):
        own = [*layer._trainable_variables, *layer._non_trainable_variables]
    else:
        own = [*layer._trainable_weights, *layer._non_trainable_weights]
    return [v for v in {id(v): v for v in own}.values() if hasattr(v, "assign")]


def _attribute_names(layer: Any) -> dict[int, str]:
    if which_keras.is_keras_own(type(layer)) or which_keras.inherits(
        layer, "Functional", "Sequential"
    ):
        return {}
    attributes = {**vars(layer), **vars(layer).get("_modules", {})}  # PyTorch keeps layers apart
    public = sorted((name for name in attributes if name[:1] != "_"), reverse=True)
    return {id(attributes[name]): escape(name) for name in public}


def _steps(things: list[Any], names: Mapping[int, str], mark: str) -> list[str]:
    unnamed = iter(range(len(things)))
    return [names.get(id(thing)) or f"{mark}{next(unnamed)}" for thing in things]


def short_name(variable: Any) -> str:
    return str(variable.name).rpartition("/")[2].partition(":")[0]


class Structure:
    def __init__(self, root: Any) -> None:
        self.root = root
        self.layers: list[Any] = []
        self.holders: dict[str, Any] = {}  # the layers that hold anything, by key
        self.variables: dict[str, Any] = {}
        self.tied: dict[str, str] = {}  # a shared tensor's later keys, to its first
        self.bindings: list[Binding] = []
        self._state = assets.DerivedState(root)
        self._first_keys: dict[Any, str] = {}
        self._collect(self._node(root, ()), "", "")
        self._follow_model_order()
        self._members = self._list_members()

    def _list_members(self) -> list[Any] | None:
        if not hasattr(self.root, "_trainable_variables"):
            return None  # Keras 2 keeps its layers in nested lists, which only a walk sees into
        return [
            (
                one.built,
                *map(id, (*one._layers, *one._trainable_variables, *one._non_trainable_variables)),
            )
            for one in self.layers
        ]

    def still_is(self, model: Any) -> bool:
        """Return whether a new walk of `model` would find the same, in a tenth of a walk's time."""
        return (
            model is self.root
            and self._members is not None
            and self._members == self._list_members()
        )

    @property
    def is_built(self) -> bool:
        return bool(self.variables or self.root.built)

    def _node(self, layer: Any, above: tuple[int, ...]) -> tuple[Any, ...]:
        self.layers.append(layer)
        above = (*above, id(layer))
        nodes = [self._node(child, above) for child in children(layer) if id(child) not in above]
        holding = [node for node in nodes if any(node[1:])]
        return layer, _own_variables(layer), self._state.bindings(layer), holding

    def _collect(self, node: tuple[Any, ...], key: str, name: str) -> None:
        layer, variables, others, nodes = node
        self.holders[key] = layer
        names = _attribute_names(layer)
        for variable, step in zip(variables, _steps(variables, names, "w"), strict=True):
            self._add_variable(variable, join(key, step), join(name, short_name(variable)))
        for one in others:
            one.key, one.name = join(key, one.key), join(name, one.name)
            self._add(one)
        for child, step in zip(nodes, _steps([n[0] for n in nodes], names, ""), strict=True):
            self._collect(child, join(key, step), join(name, child[0].name))

    def _add_variable(self, variable: Any, key: str, name: str) -> None:
        if self._add(bind(variable, key, name)):
            self.variables[key] = variable

    def _add(self, binding: Binding) -> bool:
        first = self._first_keys.setdefault(binding.identity, binding.key)
        if first == binding.key:
            self.bindings.append(binding)
        else:
            self.tied[binding.key] = first
        return first == binding.key

    def _follow_model_order(self) -> None:
        """Put the bindings in the order of Keras 2's `model.weights`, and add any it alone has.

        That makes `model.set_weights(run.get_weights())` work, and no weight is overlooked.
        """
        if hasattr(self.root, "_trainable_variables"):
            return  # Keras 3 lists its weights as they were just collected
        try:
            weights = [one for one in self.root.weights if hasattr(one, "assign")]
        except ValueError:  # not built
            return
        strays = [one for one in weights if id(one) not in self._first_keys]
        for i, stray in enumerate(strays):
            self._add_variable(stray, f"other/w{i}", short_name(stray))
        order: dict[Any, int] = {id(variable): i for i, variable in enumerate(weights)}
        self.bindings.sort(
            key=lambda one: (one.role != WEIGHT, order.get(one.identity, len(order)))
        )

    def by_layer(self, order: str) -> list[list[str]]:
        """Return the weights' keys for each of `model.layers`, in the order of an old format."""
        keys = {id(variable): key for key, variable in self.variables.items()}
        layers = getattr(self.root, "layers", ())
        return [[keys[id(w)] for w in _weights(one, order) if id(w) in keys] for one in layers]

    def finalize(self) -> None:
        """Update what layers derive from their values. Call this after assigning them."""
        self._state.finalize()

    def frozen(self) -> dict[str, list[str]]:
        layers = [key for key, layer in self.holders.items() if not layer.trainable]
        variables = [key for key, variable in self.variables.items() if not variable.trainable]
        return {"layers": layers, "variables": variables} if layers or variables else {}


def _weights(layer: Any, order: str) -> list[Any]:
    if order == "keras 2" and hasattr(layer, "_trainable_variables"):
        if not which_keras.inherits(layer, "Model"):
            return sorted(layer.weights, key=lambda weight: not weight.trainable)
        inner = [weight for child in children(layer) for weight in _weights(child, order)]
        return list({id(weight): weight for weight in inner + _own_variables(layer)}.values())
    try:
        return (
            [*layer.trainable_weights, *layer.non_trainable_weights]
            if order == "h5"
            else layer.weights
        )
    except ValueError:  # a Keras 2 model that is not built
        return []


def freeze(model: Structure, frozen: Mapping[str, Any]) -> None:
    if frozen.get("as_configured"):
        return
    layers, variables = set(frozen.get("layers", ())), set(frozen.get("variables", ()))
    # Setting a layer sets all below it, a shared layer among them; the second pass mends that.
    for key, layer in 2 * list(model.holders.items()):
        if layer.trainable != (key not in layers):
            layer.trainable = key not in layers
    if hasattr(model.root, "_trainable_variables"):
        for key, variable in model.variables.items():
            variable.trainable = model.tied.get(key, key) not in variables
