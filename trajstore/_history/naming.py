"""Keeping a tensor's name for as long as it lives.

Keras numbers its layers anew in each process, and wrapping a trunk changes every path in it. But a
history is only useful if `dense/kernel` means one tensor throughout.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from trajstore._base.types import EXTRA, FIT, STATE, Schema, Snapshot, TensorSpec, tensor_digests
from trajstore._formats.protocol import FrameReader
from trajstore._history.keras_names import ADDED, own_name

_Layer = list[int]


def unique_names(specs: Sequence[TensorSpec], settled: Iterable[int] = ()) -> list[TensorSpec]:
    """Add "#2", "#3" and so on to repeated names. Names at the `settled` slots stay as they are."""
    settled = set(settled)
    taken = {(specs[slot].role, specs[slot].name) for slot in settled}
    wanted = {(spec.role, spec.name) for spec in specs}
    result = list(specs)
    for slot, spec in enumerate(specs):
        if slot in settled:
            continue
        name, number = (spec.role, spec.name), 1
        while name in taken or (number > 1 and name in wanted):
            number += 1
            name = (spec.role, f"{spec.name}#{number}")
        taken.add(name)
        if number > 1:
            result[slot] = replace(spec, name=name[1])
    return result


def carry_names(snapshot: Snapshot, previous: FrameReader) -> Snapshot:
    """Return the snapshot with its models' tensors named as in the frame before."""
    specs, old = list(snapshot.schema.tensors), previous.schema.tensors
    if not snapshot.models or snapshot.schema.tensors == old:
        return snapshot
    prefixes = tuple(f"{part.key}/" if part.key else "" for part in snapshot.models)
    layers, old_layers = _layers(specs, prefixes), _layers(old, prefixes)
    if _places(specs, layers) == _places(old, old_layers):
        by_key = {(spec.role, spec.key): spec.name for spec in old}
        slots = (i for layer in layers for i in layer if (specs[i].role, specs[i].key) in by_key)
        names = {i: by_key[specs[i].role, specs[i].key] for i in slots}
    elif (pairs := _same_layers(specs, layers, old, old_layers)) is not None:
        names = {i: name for both in pairs for i, name in _adapted_names(specs, old, *both).items()}
    else:
        names = _match(snapshot, layers, previous, old_layers)
    for slot, name in names.items():
        specs[slot] = replace(specs[slot], name=name)
    schema = Schema(tuple(unique_names(specs, names)), snapshot.schema.tree)
    return replace(snapshot, schema=schema)


def _layers(specs: Sequence[TensorSpec], prefixes: tuple[str, ...]) -> list[_Layer]:
    by_owner = defaultdict(list)
    for slot, spec in enumerate(specs):
        if spec.role not in (EXTRA, FIT) and spec.key.startswith(prefixes):
            by_owner[spec.role, spec.key.rpartition("/")[0]].append(slot)
    return [sorted(slots, key=lambda slot: specs[slot].key) for slots in by_owner.values()]


def _places(specs: Sequence[TensorSpec], layers: list[_Layer]) -> set[Hashable]:
    """Return each tensor's role, key and shape, to compare architectures. State is left out."""
    own = (specs[i] for layer in layers for i in layer)
    return {(spec.role, spec.key, spec.shape) for spec in own if spec.role != STATE}


def _match(
    snapshot: Snapshot, layers: list[_Layer], previous: FrameReader, old_layers: list[_Layer]
) -> dict[int, str]:
    """Pair new layers with old ones, surest evidence first, and return the old names by slot."""
    specs, old = snapshot.schema.tensors, previous.schema.tensors
    digests = tensor_digests(snapshot)
    signs: list[Callable[[TensorSpec, int], Hashable]] = [
        lambda spec, digest: (digest, *spec.name.split("/")[-2:]),
        lambda spec, digest: digest,
        lambda spec, _: spec.name,
        lambda spec, _: tuple(spec.name.split("/")[-2:]),
        lambda spec, _: (spec.key, spec.name.split("/")[-1]),
    ]
    names: dict[int, str] = {}
    for sign in signs:
        waiting = defaultdict(list)
        for layer in old_layers:
            marks = ((old[i].role, old[i].shape, sign(old[i], previous.digest(i))) for i in layer)
            waiting[tuple(marks)].append(layer)
        unpaired = []
        for layer in layers:
            marks = ((specs[i].role, specs[i].shape, sign(specs[i], digests[i])) for i in layer)
            if same := waiting.get(tuple(marks)):
                names.update((i, old[j].name) for i, j in zip(layer, same.pop(0), strict=True))
            else:
                unpaired.append(layer)
        layers, old_layers = unpaired, [layer for rest in waiting.values() for layer in rest]
    # Those left may have been given LoRA or quantized, as the model around them changed.
    for sign in signs[:4]:
        by_base = defaultdict(list)
        for layer in old_layers:
            base = tuple(sign(old[i], previous.digest(i)) for i in _base(old, layer))
            by_base[base].append(layer)
        for layer in (layer for layer in layers if layer[0] not in names):
            same = by_base[tuple(sign(specs[i], digests[i]) for i in _base(specs, layer))]
            if same and _is_adapted(specs, layer, old, same[0]):
                names.update(_adapted_names(specs, old, layer, same.pop(0)))
        old_layers = [layer for rest in by_base.values() for layer in rest]
    return names


def _base(specs: Sequence[TensorSpec], layer: _Layer) -> _Layer:
    """Return a layer's slots sorted by name, without those that LoRA and quantization add."""
    named = sorted((own_name(specs[slot]), slot) for slot in layer)
    return [slot for name, slot in named if name not in ADDED]


def _is_adapted(
    specs: Sequence[TensorSpec], layer: _Layer, old: Sequence[TensorSpec], old_layer: _Layer
) -> bool:
    """Return whether two layers differ, and only in tensors that LoRA or quantization add."""
    ours, theirs = [own_name(specs[i]) for i in layer], [own_name(old[i]) for i in old_layer]
    differing = set(ours) ^ set(theirs)
    unique = len(ours) == len(set(ours)) and len(theirs) == len(set(theirs))
    return bool(unique and differing and differing <= ADDED and set(ours) - ADDED)


def _same_layers(
    specs: Sequence[TensorSpec],
    layers: list[_Layer],
    old: Sequence[TensorSpec],
    old_layers: list[_Layer],
) -> list[tuple[_Layer, _Layer]] | None:
    """Pair each layer with the old one at its place.

    Return None unless LoRA and quantization are all that changed.
    """
    ours, theirs = (
        {(side[one[0]].role, side[one[0]].key.rpartition("/")[0]): one for one in all_}
        for side, all_ in ((specs, layers), (old, old_layers))
    )
    places = [place for place in ours | theirs if place[0] != STATE]
    if not all(place in ours and place in theirs for place in places):
        return None
    pairs = [(ours[place], theirs[place]) for place in places]
    for layer, old_layer in pairs:
        same = _places(specs, [layer]) == _places(old, [old_layer])
        if not (same or _is_adapted(specs, layer, old, old_layer)):
            return None
    return pairs


def _adapted_names(
    specs: Sequence[TensorSpec], old: Sequence[TensorSpec], layer: _Layer, old_layer: _Layer
) -> dict[int, str]:
    """Name a layer's slots as in the old layer. A new tensor is named like the layer's others."""
    if not _is_adapted(specs, layer, old, old_layer):
        return {i: old[j].name for i, j in zip(layer, old_layer, strict=True)}
    known = {own_name(old[slot]): old[slot].name for slot in old_layer}
    own, name = next(iter(known.items()))
    start, _, number = name.rpartition(own)
    named = ((slot, own_name(specs[slot])) for slot in layer)
    return {slot: known.get(own, f"{start}{own}{number}") for slot, own in named}
