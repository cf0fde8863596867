"""What the classic layout can hold. The rest is refused before anything is queued."""

from collections import Counter

from trajstore._base import text
from trajstore._base.paths import stays_inside
from trajstore._base.types import BY_LAYER, WEIGHT, Description, NewFrame, Snapshot, layer_place
from trajstore._formats import tar
from trajstore._formats.gtar import containers, paths
from trajstore._formats.gtar.group_members import GroupMembers
from trajstore._formats.gtar.paths import Place
from trajstore.errors import UsageError


def refusal(name: str, what: str) -> UsageError:
    return UsageError(
        f"{name}: keras_gtar's layout cannot hold {what}. Write a new .tar instead; "
        f"'trajstore convert {name} new.tar' carries the history over."
    )


def check_path(group: GroupMembers, what: str, member: str) -> None:
    path = group.prefix + member
    too_long = (
        group.store.kind == containers.TAR and len(path.encode(errors="ignore")) > tar.MAX_NAME
    )
    if too_long or not stays_inside(path):
        raise refusal(group.store.name, f"{what}, because it becomes part of a path")


def places_of(group: GroupMembers, frame: NewFrame) -> list[list[Place]]:
    """Return each tensor's (layer, weight) places, or raise if the layout cannot hold the frame."""
    name, label, snapshot = group.store.name, frame.info.label, frame.snapshot
    check_path(group, f"the label {label!r}", paths.weight((999, 99), label, "float32"))
    if "/" in label:
        raise refusal(name, f"the label {label!r}, because it becomes part of a path")
    if len(snapshot.models) > 1 or any(model.key for model in snapshot.models):
        raise refusal(name, "models inside a dict")
    if frame.tolerance or frame.info.tolerance:
        raise refusal(name, "a tolerance")
    if not snapshot.arrays:
        raise refusal(name, "a frame without weights")
    for spec in snapshot.schema.tensors:
        if spec.role != WEIGHT:
            raise refusal(name, f"{spec.name!r}, which is no weight but {spec.role} data")
        if spec.dtype not in paths.TYPES:
            raise refusal(name, f"{spec.name!r}, which is {spec.dtype}, not float32 or float64")
    places = _places(snapshot)
    if own := [s.name for s, at in zip(snapshot.schema.tensors, places, strict=True) if not at]:
        raise refusal(name, f"weights that the model itself owns ({text.listing(own)})")
    return places


def _places(snapshot: Snapshot) -> list[list[Place]]:
    specs = snapshot.schema.tensors
    if snapshot.schema.tree == BY_LAYER:
        return [[layer_place(spec.key)] for spec in specs]
    description = snapshot.models[0].description if snapshot.models else None
    if description is None or "by_layer" not in description.details:
        return [[(slot, 0)] for slot in range(len(specs))]
    found: dict[str, list[Place]] = {spec.key: [] for spec in specs}
    for i, keys in enumerate(description.details["by_layer"]):
        for j, key in enumerate(keys):
            found[key].append((i, j))
    return list(found.values())


def slots_in(group: GroupMembers, snapshot: Snapshot, places: list[list[Place]]) -> list[int]:
    """Return the snapshot's slot for each of the group's tensors; raise if their shapes differ."""
    specs, stored = snapshot.schema.tensors, group.schema.tensors
    if group.schema.tree == BY_LAYER:
        # Keras 3 and 2 number a model's layers alike, except for its inputs: go by rank.
        ranked = sorted((place, slot) for slot, several in enumerate(places) for place in several)
        slots = [slot for _, slot in ranked]
        sizes = (Counter(at[0] for s in one for at in sorted(s)) for one in (places, group.places))
        alike = len({tuple(sorted(counts.values())) for counts in sizes}) == 1
    else:
        by_key = {spec.key: slot for slot, spec in enumerate(specs)}
        alike = by_key.keys() == {spec.key for spec in stored}
        slots = [by_key[spec.key] for spec in stored] if alike else []
    found = [(specs[slot].dtype, specs[slot].shape) for slot in slots]
    if not alike or found != [(spec.dtype, spec.shape) for spec in stored]:
        raise refusal(group.store.name, "a changed architecture: the weights' shapes differ")
    return slots


def check_model(name: str, stored: Description | None, new: Description | None) -> None:
    # Of a model that keras_gtar wrote, only the shapes can be compared.
    if not (stored and new and "by_layer" in stored.details):
        return
    # A description without `parts` or LoRA's settings has a fingerprint that leaves them out.
    older = "name" not in next(iter(stored.details.get("layers", ())), {})
    same = (new.fingerprint, older and new.details.get("config_fingerprint"))
    if stored.fingerprint not in same:
        raise refusal(name, "a changed architecture")
