"""Which tensor of one frame is which of another, whoever wrote and named them."""

import re
from collections import defaultdict
from collections.abc import Hashable

from trajstore._base import records
from trajstore._base.records import TensorSpec
from trajstore._history.frame import Tensors

Pair = tuple[TensorSpec, TensorSpec]
_KERAS_FILES = (records.KERAS_STORE, records.BY_LAYER_H5, records.BY_LAYER)


def _in_one_history(a: Tensors, b: Tensors) -> bool:
    return (a._archive_id, a._origin.title) == (b._archive_id, b._origin.title)


def pair(a: Tensors, b: Tensors) -> list[Pair]:
    """By name; but two runs number their layers differently, so there the place comes first."""
    old, new = a._specs(), b._specs()
    by_name = {spec.name: spec for spec in new}
    partners: dict[str, TensorSpec] = {}
    if not _in_one_history(a, b) and {spec.name for spec in old} != by_name.keys():
        trees = [side._contents.schema.tree for side in (a, b)]
        found = _by_key(old, new)
        if len(found) < min(len(old), len(new)) and trees[0] != trees[1]:
            found = _across_formats(a, b) or found
        partners = {ours.name: by_name.pop(theirs.name) for ours, theirs in found}
    for spec in old:
        if spec.name not in partners and spec.name in by_name:
            partners[spec.name] = by_name[spec.name]
    return [(spec, partners[spec.name]) for spec in old if spec.name in partners]


def _by_key(old: list[TensorSpec], new: list[TensorSpec]) -> list[Pair]:
    by_key = {spec.key: spec for spec in new}
    same_structure = {spec.key for spec in old} == by_key.keys()
    return [
        (spec, by_key[spec.key])
        for spec in old
        if spec.key in by_key
        and (same_structure or _unnumbered(spec.name) == _unnumbered(by_key[spec.key].name))
    ]


def _across_formats(a: Tensors, b: Tensors) -> list[Pair]:
    old, new = ([s for s in side._specs() if s.alias_of is None] for side in (a, b))
    trees = [side._contents.schema.tree for side in (a, b)]
    found: list[Pair] = []
    if any(tree in _KERAS_FILES for tree in trees):
        ours, theirs = _by_layer(old), _by_layer(new)
        for layer, specs in ours.items():
            found += _within_layer(specs, theirs.get(layer, []))
    if any(tree in (*_KERAS_FILES, records.IN_ORDER) for tree in trees):
        ours_taken, theirs_taken = ({pair[side] for pair in found} for side in (0, 1))
        ours_left = [spec for spec in old if spec not in ours_taken]
        theirs_left = [spec for spec in new if spec not in theirs_taken]
        if [spec.shape for spec in ours_left] == [spec.shape for spec in theirs_left]:
            found += zip(ours_left, theirs_left, strict=True)
    return found


def _by_layer(specs: list[TensorSpec]) -> dict[Hashable, list[TensorSpec]]:
    """A layer is known by its path without Keras's numbers, and its rank among those alike."""
    layers: dict[str, list[TensorSpec]] = defaultdict(list)
    for spec in specs:
        layers[spec.name.rpartition("/")[0]].append(spec)
    alike: dict[str, list[str]] = defaultdict(list)
    for path in sorted(layers, key=_numbers):
        # Keras 2 files name an attention layer's parts by their attributes.
        alike[re.sub(r"/_(\w+)_dense$", r"/\1", _unnumbered(path))].append(path)
    return {
        (plain, len(paths), rank): layers[path]
        for plain, paths in alike.items()
        for rank, path in enumerate(paths)
    }


def _within_layer(old: list[TensorSpec], new: list[TensorSpec]) -> list[Pair]:
    """Keras's files mostly number a layer's weights, in the layer's own order."""
    by_name = {spec.name.rpartition("/")[2]: spec for spec in new}
    named = [(s, by_name[last]) for s in old if (last := s.name.rpartition("/")[2]) in by_name]
    if len(named) < len(old) and [s.shape for s in old] == [s.shape for s in new]:
        return list(zip(old, new, strict=True))
    return named


def _unnumbered(name: str) -> str:
    return re.sub(r"_\d+(?=/|$)", "", name)


def _numbers(path: str) -> list[int]:
    found = (re.search(r"_([0-9]{1,18})$", step) for step in path.split("/"))
    return [int(match[1]) if match else -1 for match in found]
