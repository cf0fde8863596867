"""A PEFT model's frame as the plain model that `merge_and_unload` would give."""

import copy
import json
import re
from dataclasses import replace
from typing import Any

from trajstore._analysis import peft_layers
from trajstore._base import nesting, text
from trajstore._base.types import ASSET, WEIGHT, Schema, Snapshot
from trajstore._history import memory
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError

_OF_AN_ADAPTER = re.compile(r"(^|[./])(base_layer\.|prompt_encoder\.|token_adapter\.|(lora|ia3)_)")


def merged(frame: StoredFrame) -> StoredFrame:
    whole = frame.unread_snapshot().with_roles((WEIGHT, ASSET))
    specs = whole.schema.tensors
    # Tied tensors are one object, which shows afterwards whether they still are.
    owners = (at if one.alias_of is None else one.alias_of for at, one in enumerate(specs))
    stored = [(spec, whole.values[owner]) for spec, owner in zip(specs, owners, strict=True)]
    tensors, tree = peft_layers.merged(frame, stored, rounds=True)
    odd = [spec.name for spec, _ in tensors if _OF_AN_ADAPTER.search(spec.name)]
    if odd or tensors is stored:
        found = f"{text.listing(odd, 3)} are of another kind" if odd else "it has none"
        raise UsageError(
            f"{frame.title}: only the adapters of PEFT's LoRA can be merged, and {found}. Leave "
            "out `merge`, or restore the frame into the model and call its `merge_and_unload`."
        )
    slots: dict[int, int] = {}
    firsts = [slots.setdefault(id(values), at) for at, (_, values) in enumerate(tensors)]
    plain = tuple(
        replace(spec, alias_of=None if first == at else first)
        for at, ((spec, _), first) in enumerate(zip(tensors, firsts, strict=True))
    )
    shared = {plain[at].name for at, first in enumerate(firsts) if firsts.count(first) > 1}
    tree = copy.deepcopy(tree)
    for _, node in nesting.nodes(tree):
        _untie_if_apart(node, {name.rpartition("/")[2] for name in shared})
    snapshot = Snapshot(Schema(plain, tree), ()).with_values(values for _, values in tensors)
    info = replace(frame.info, has_state=False)
    rest = {"locations": frame.origin.locations, "bases": frame.reader.base_models()}
    return memory.frame_of(frame.origin.title, info, snapshot, **rest)


def _untie_if_apart(node: Any, shared: set[str]) -> None:
    """Keep `from_pretrained` from tying two weights again, if an adapter has moved only one."""
    if isinstance(node, dict) and "files" in node and not shared.issuperset(node.get("tied", ())):
        config = json.loads(node["files"]["config.json"]) | {"tie_word_embeddings": False}
        node["files"], node["tied"] = (
            node["files"] | {"config.json": json.dumps(config, indent=2)},
            [],
        )
