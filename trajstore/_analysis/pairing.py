"""Matching the tensors of two frames, even if different programs wrote and named them."""

import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from trajstore._base import types
from trajstore._base.types import TensorSpec
from trajstore._history.stored import StoredFrame

Specs = list[TensorSpec]
Pair = tuple[TensorSpec, TensorSpec]
_KERAS_FILES = (types.KERAS_STORE, types.BY_LAYER_H5, types.BY_LAYER)
_DEFAULT_ADAPTER = re.compile(
    r"(?<=\.lora_magnitude_vector)\.default\.weight$|(\.modules_to_save)?\.default\b"
)
# Common layer classes are listed, since no config names those inside a subclassed model.
_COMMON_LAYERS = {
    *("dense", "einsumdense", "embedding", "prelu", "sequential", "functional", "model"),
    *("lstm", "gru", "simplernn", "rnn", "bidirectional", "timedistributed", "multiheadattention"),
    *(f"{kind}normalization" for kind in ("", "batch", "layer", "group", "rms")),
    *(f"{kind}conv{n}d" for kind in ("", "separable", "depthwise") for n in (1, 2, 3)),
    *(f"conv{n}dtranspose" for n in (1, 2, 3)),
}


def _in_one_history(a: StoredFrame, b: StoredFrame) -> bool:
    return (a.archive_id, a.origin.title) == (b.archive_id, b.origin.title)


def pair(a: StoredFrame, b: StoredFrame) -> list[Pair]:
    """Match the tensors of two frames by name, or by place where Keras made up the names.

    Two runs of one architecture can number such names differently.
    """
    old, new = a.specs(), b.specs()
    by_name = {spec.name: spec for spec in new}
    partners: dict[str, TensorSpec] = {}
    if not _in_one_history(a, b) and {spec.name for spec in old} != by_name.keys():
        automatic = _automatic_names(a, b)
        given = by_name.keys() - automatic
        found = [(spec, by_name[spec.name]) for spec in old if spec.name in given]
        same_structure = {s.key for s in old} == {s.key for s in new}
        same_structure &= all(ours.key == theirs.key for ours, theirs in found)
        found += _by_key(*_left(old, new, found), automatic, same_structure)
        trees = [side.schema.tree for side in (a, b)]
        if trees[0] != trees[1]:
            found += _across_formats(*_left(old, new, found), trees, automatic)
        found += _with_adapter_file(*_left(old, new, found))
        partners = {ours.name: by_name.pop(theirs.name) for ours, theirs in found}
    for spec in old:
        if spec.name not in partners and spec.name in by_name:
            partners[spec.name] = by_name[spec.name]
    return [(spec, partners[spec.name]) for spec in old if spec.name in partners]


def _automatic_names(a: StoredFrame, b: StoredFrame) -> set[str]:
    """Return the names that contain a layer's class, as "block/dense_7/kernel" does."""
    classes = set(_COMMON_LAYERS)
    for part in (*a.reader.models(), *b.reader.models()):
        if part.description:
            found = re.findall(r'"class_name": ?"(\w+)"', part.description.config or "")
            classes.update(name.lower() for name in found)
    return {
        name
        for name in (*a, *b)
        if classes.intersection(_unnumbered(name).replace("_", "").split("/")[:-1])
    }


def _left(old: Specs, new: Specs, found: list[Pair]) -> tuple[Specs, Specs]:
    ours, theirs = ({one[side] for one in found} for side in (0, 1))
    return [spec for spec in old if spec not in ours], [spec for spec in new if spec not in theirs]


def _by_key(old: Specs, new: Specs, automatic: set[str], same_structure: bool) -> list[Pair]:
    by_key = {spec.key: spec for spec in new}
    return [
        (spec, other)
        for spec in old
        if (other := by_key.get(spec.key))
        if same_structure
        or (spec.name in automatic and _unnumbered(spec.name) == _unnumbered(other.name))
    ]


def _with_adapter_file(old: Specs, new: Specs) -> list[Pair]:
    """Match a PEFT model's tensors with those of an adapter's file, which omits its own name."""
    found: list[Pair] = []
    for side, (model, file) in enumerate(((old, new), (new, old))):
        by_name = {spec.name: spec for spec in file}
        for spec in model:
            own = _DEFAULT_ADAPTER.sub("", spec.name)
            if own != spec.name and (other := by_name.pop(own, None)):
                found.append((other, spec) if side else (spec, other))
    return found


def _across_formats(old: Specs, new: Specs, trees: list[Any], automatic: set[str]) -> list[Pair]:
    old, new = ([spec for spec in specs if spec.alias_of is None] for specs in (old, new))
    found: list[Pair] = []
    if from_keras := any(tree in _KERAS_FILES for tree in trees):
        ours, theirs = _by_layer(old, automatic), _by_layer(new, automatic)
        for layer, specs in ours.items():
            found += _within_layer(specs, theirs.get(layer, []))
    old, new = _left(old, new, found)
    if [spec.shape for spec in old] == [spec.shape for spec in new]:
        nameless = any(tree in (types.IN_ORDER, types.BY_LAYER) for tree in trees)
        # Keras 2 names every layer in its files by its class.
        found += [
            one
            for one in zip(old, new, strict=True)
            if nameless or (from_keras and automatic & {spec.name for spec in one})
        ]
    return found


def _by_layer(specs: Specs, automatic: set[str]) -> dict[Hashable, list[TensorSpec]]:
    """Group tensors by layer, under a key that does not depend on Keras's numbering.

    The key has the layer's path without numbers, and its rank among the layers with that path.
    """
    layers: dict[str, list[TensorSpec]] = defaultdict(list)
    for spec in specs:
        layers[spec.name.rpartition("/")[0]].append(spec)
    alike: dict[str, list[str]] = defaultdict(list)
    for path in sorted(layers, key=_numbers):
        plain = _unnumbered(path) if layers[path][0].name in automatic else path
        # Keras 2 files name an attention layer's parts by their attributes.
        alike[re.sub(r"/_(\w+)_dense$", r"/\1", plain)].append(path)
    return {
        (plain, len(paths), rank): layers[path]
        for plain, paths in alike.items()
        for rank, path in enumerate(paths)
    }


def _within_layer(old: list[TensorSpec], new: list[TensorSpec]) -> list[Pair]:
    """Match a layer's weights by name, or else by order, as Keras's files mostly number them."""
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
