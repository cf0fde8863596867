"""The frozen weights that a checkpoint lacks, since the script's model should have them already."""

from collections.abc import Collection, Mapping
from typing import Any

from trajstore._base import nesting, text
from trajstore._base.keys import escape
from trajstore._frameworks import in_place
from trajstore._frameworks.torch import fixed, torch_values
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk
from trajstore._frameworks.trees import Builder
from trajstore._trainers.checkpoints import CheckpointOrigin
from trajstore.errors import UsageError


def of_peft_model(stored: Builder) -> dict[str, int]:
    """Leave unread the weights that PEFT's own checkpoint lacks, and return their digests."""
    tree, reader = stored.frame.schema.tree, stored.frame.reader
    if reader.is_sharded or not (isinstance(tree, dict) and "adapters" in tree):
        return {}
    slots = {key: stored.slots[key] for key in nesting.frozen_keys(tree) & stored.slots.keys()}
    stored.stand_ins |= {slot: reader.unread(slot) for slot in slots.values()}
    return {key: reader.digest(slot) for key, slot in slots.items()}


def entries_of(model: Any, keys: Collection[str]) -> dict[str, Any]:
    """Return the entries of a model's state_dict that have these keys in a frame."""
    module = TorchModule(model)
    entries = module.state().items() if keys else ()
    return {name: one for name, one in entries if escape(module.unwrapped(name)) in keys}


def put_right(
    title: str,
    model: Any,
    digests: Mapping[str, int],
    origin: CheckpointOrigin | None,
    storage_options: Any,
) -> None:
    """Check the weights where they lie, and read any that differs from the archive, or raise."""
    bindings = Walk(title, model, unwraps=True).bindings if digests else []
    wrong = [
        one
        for one in bindings
        if one.key in digests and in_place.size_of(one) and in_place.digest(one) != digests[one.key]
    ]
    if not wrong:
        return
    if unloadable := fixed.names_in({one.name: one.tensor for one in bindings}) & {
        one.name for one in wrong
    }:
        raise _other_base(title, unloadable)
    if origin is not None:
        with origin.opened(storage_options) as frame:
            specs = {frame.schema.tensors[slot].key: slot for slot in frame.slots.values()}
            slots = [specs.get(one.key) for one in wrong]
            if all(
                at is not None and frame.schema.tensors[at].shape == one.shape
                for one, at in zip(wrong, slots, strict=True)
            ):
                for one in wrong:
                    assert one.write
                    one.write(frame.reader.unread(specs[one.key]).read())
                return
    raise UsageError(
        f"{title}: the frozen weights {text.listing([one.name for one in wrong], 3)} are not those "
        "that the run was trained with, and `include` or `exclude` has kept them out of the "
        "archive. Load or seed the model as it was then. For a new run, choose another archive or "
        "`group`."
    )


def compare_fixed(title: str, model: Any, weights: Mapping[str, Any]) -> set[str]:
    """Raise unless a checkpoint agrees in the entries that cannot be loaded. Return their names."""
    state = TorchModule(model).state()
    names = fixed.names_in(state)
    given = (name for name in names if torch_values.is_tensor(weights.get(name)))
    if odd := {name for name in given if fixed.digest(state[name]) != fixed.digest(weights[name])}:
        raise _other_base(title, odd)
    return names


def _other_base(title: str, names: Collection[str]) -> UsageError:
    return UsageError(
        f"{title}: cannot resume, in {text.listing(sorted(names), 4)}: {fixed.ADVICE}."
    )
