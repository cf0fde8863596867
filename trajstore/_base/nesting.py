"""A schema's tree, which says how the source was nested and what its leaves were."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from trajstore._base.keys import escape, join, unescape

# Leaves whose tensors lie below their key: JSON in `SETTINGS`, and the arrays that it names.
PACKED, OPTIMIZER, SETTINGS = "packed", "optimizer", "settings"
# Keys outside the tree, which no escaped step reads like: a training loop's own state; an imported
# checkpoint's files and the training state in them; and files that are kept as bytes.
LOOP, CHECKPOINT, STATES, FILES = _RESERVED = "%loop", "%checkpoint", "%states", "%files"
# What people call the model among other things.
MODEL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights")
LIGHTNING_VERSION = "pytorch-lightning_version"  # only its checkpoints have this key


def is_reserved(key: str) -> bool:
    return key.startswith(_RESERVED)


def file_key(name: str, piece: int) -> str:
    return f"{FILES}/{escape(name)}/{piece}"


def file_of(key: str) -> str | None:
    """Return the name of the file whose first piece has this key; None for any other key."""
    steps = key.split("/")
    return unescape(steps[1]) if steps[::2] == [FILES, "0"] else None


@dataclass(frozen=True)
class Reference:
    """A placeholder, inside a packed value, for what the frame stores under `key`."""

    key: str


def kind_of(node: Any) -> str | None:
    if isinstance(node, dict) and node:
        return str(next(iter(node)))
    return node if isinstance(node, str) else None


def children(node: Any) -> list[tuple[Any, Any]]:
    """Return a node's children as (step, child) pairs. A module's plain tensors are not listed."""
    items = node[kind] if isinstance(node, dict) and (kind := kind_of(node)) else None
    if not isinstance(items, list):
        return []
    if kind in ("list", "tuple"):
        return list(enumerate(items))
    return [(one[0], one[1]) for one in items if isinstance(one, list) and len(one) == 2]


def nodes(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    yield key, node
    for step, child in children(node):
        yield from nodes(child, join(key, escape(step)))


class Module(NamedTuple):
    """A PyTorch module's key, and the keys of its tensors that no optimizer should move."""

    key: str
    frozen: frozenset[str]
    buffers: frozenset[str]


def modules(tree: Any) -> list[Module]:
    def keys(key: str, names: Any) -> frozenset[str]:
        return frozenset(join(key, escape(one)) for one in names if isinstance(one, str))

    return [
        Module(key, *(keys(key, _list(node.get(field))) for field in ("frozen", "buffers")))
        for key, node in nodes(tree)
        if isinstance(node, dict) and kind_of(node) == "module"
    ]


def model_key(tree: Any) -> str | None:
    """Return the key of the entry that is named like a model, or of the only PyTorch module."""
    steps = {step for step, child in children(tree) if kind_of(child) in ("dict", "module")}
    named = [key for key in MODEL_KEYS if key in steps and kind_of(tree) == "dict"]
    found = [one.key for one in modules(tree)]
    if len(found) == 1 and (len(named) != 1 or found[0].startswith(f"{named[0]}/")):
        return found[0]
    if not named and len(every := children(tree)) == 1 and (inner := model_key(every[0][1])):
        return join(escape(every[0][0]), inner)  # as in {"app": {"model": ...}}
    return named[0] if len(named) == 1 else None


def frozen_keys(tree: Any) -> set[str]:
    return {key for module in modules(tree) for key in module.frozen}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
