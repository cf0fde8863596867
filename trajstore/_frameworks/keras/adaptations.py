"""The tensors that Keras adds to a layer for LoRA and for quantization, told by their names."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from trajstore._base.types import WEIGHT, Snapshot, TensorSpec, tensor_digests, weights_digest
from trajstore._history.keras_names import FACTORS, own_name


def layers(specs: Sequence[TensorSpec]) -> list[dict[str, int]]:
    """Return, for each layer, the slots of its weights by their names within it."""
    found: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for slot, spec in enumerate(specs):
        if spec.role == WEIGHT:
            layer = found[spec.key.rpartition("/")[0], spec.name.rpartition("/")[0]]
            layer[spec.name if own_name(spec) in layer else own_name(spec)] = slot
    return list(found.values())


def digest_before_lora(snapshot: Snapshot, known: Collection[int] = ()) -> int | None:
    """Return the weights' digest, leaving out the LoRA factors that are still zero in effect.

    Return None if there are no such factors. Factors whose own digests are `known` were there
    before, and count.
    """
    specs = snapshot.schema.tensors
    idle = [
        (layer[a], layer[b])
        for layer in layers(specs)
        for a, b in FACTORS.values()
        if a in layer and b in layer
        if not (snapshot.arrays[layer[a]].any() and snapshot.arrays[layer[b]].any())
    ]
    if not idle:
        return None
    digests = tensor_digests(snapshot)
    new = {slot for pair in idle if not all(digests[i] in known for i in pair) for slot in pair}
    kept = [slot for slot in range(len(specs)) if slot not in new]
    return weights_digest([specs[slot] for slot in kept], [digests[slot] for slot in kept])
