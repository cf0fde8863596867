"""The one PyTorch model of a frame, as a state_dict."""

import collections
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trajstore._base import nesting, text
from trajstore._base.keys import WRAPPER_STEPS, below, escape, join
from trajstore._base.types import ASSET, WEIGHT
from trajstore._frameworks import parts
from trajstore._frameworks.trees import Builder
from trajstore._history.state_files.reading import with_state
from trajstore._history.stored import StoredFrame
from trajstore.errors import NotFoundError, UsageError


def with_any_state(frame: StoredFrame) -> StoredFrame:
    with contextlib.suppress(NotFoundError):
        return with_state(frame)
    return frame


@dataclass(frozen=True)
class Model:
    frame: StoredFrame
    part: parts.Part
    details: Mapping[str, Any]  # the fields of its node in the tree

    def state_dict(self, framework: str) -> Any:
        """Return the state_dict, without the prefixes that compiling or wrapping adds."""
        stored, key = Builder(self.frame, framework), self.part.key
        specs = (one for one in stored.specs if one.role in (WEIGHT, ASSET))
        stored.read(stored.slots[one.key] for one in specs if self.part.key_in_target(one.key))
        whole = stored.value(key)
        start = (
            f"{self.part.submodule}." if self.part.submodule else self.details.get("wrapped", "")
        )
        is_wrapped = all(_uncompiled(str(name)).startswith("module.") for name in whole)
        if is_wrapped and not (start or self.details):  # a state_dict that was taken from DDP
            start = "".join(next(iter(whole), "").partition("module.")[:2])

        def renamed(entries: Mapping[str, Any], dot: str) -> Any:
            own = ((f"{name}{dot}", one) for name, one in entries.items())
            return collections.OrderedDict(
                (_uncompiled(name.removeprefix(start)).removesuffix(dot), one)
                for name, one in own
                if name.startswith(start)
            )

        found = renamed(whole, "")
        if hasattr(whole, "_metadata"):
            found._metadata = renamed(whole._metadata, ".")
        return found


def _uncompiled(name: str) -> str:
    return name.replace(f"{WRAPPER_STEPS[0]}.", "")


def find(frame: StoredFrame, part: str | None) -> Model:
    tree = frame.schema.tree
    nodes = dict(nesting.nodes(tree))
    where = parts.Part(nesting.model_key(tree) or "") if part is None else parts.find(frame, part)
    node: Any = nodes.get(where.key)
    if frame.reader.models() or not isinstance(tree, dict):
        raise UsageError(
            f"{frame.title} holds no PyTorch model. Leave out the format, and end the name in "
            ".keras, .npz or .safetensors."
        )
    if not _is_state_dict(node) or (part is None and _has_rival(frame, where.key)):
        inside = [join(where.key, escape(step)) for step, _ in nesting.children(node)]
        inside = [str(step) for step, _ in nesting.children(tree)] if part is None else inside
        raise UsageError(
            f"{frame.title}: cannot tell which of {text.listing(inside)} is the model. Name it "
            "with `part` (--part)."
        )
    if where.submodule:
        path = _uncompiled(where.submodule.removeprefix(node.get("wrapped", "")))
        inner = {
            _uncompiled(f"{at}.")[:-1]: one for at, one in node.get("inner_models", {}).items()
        }
        return Model(frame, where, inner.get(path, {}))
    return Model(frame, where, node if "module" in node else {})


def _is_state_dict(node: Any) -> bool:
    if nesting.kind_of(node) != "dict":
        return nesting.kind_of(node) == "module"
    return all(
        "." in str(step) or step == "_extra_state" or nesting.kind_of(one) in ("tensor", "torch")
        for step, one in nesting.children(node)
    )


def _has_rival(frame: StoredFrame, key: str) -> bool:
    """Return whether another state_dict stands beside a module whose key is not a model's."""
    if not key or key in nesting.MODEL_KEYS:
        return False
    return any("." in one.key and below(one.key, key) is None for one in frame.specs())
