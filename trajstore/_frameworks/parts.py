"""Finding a part of a frame: one of its models, or a submodel."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from trajstore._base import nesting, text
from trajstore._base.keys import below, escape, join, unescape, without_wrappers
from trajstore._base.types import EXTRA, WEIGHT
from trajstore._frameworks.trees import Builder
from trajstore._history.naming import unique_names
from trajstore._history.stored import StoredFrame
from trajstore.errors import NotFoundError, UsageError


class Part(NamedTuple):
    key: str = ""  # the start of its tensors' keys
    submodule: str = ""  # and of their names in the PyTorch module there

    def key_in_target(self, key: str) -> str | None:
        """Translate a frame's key to the target's, or return None if it is outside this part.

        The target's keys start with `self.key` too, but lack the submodule's name.
        """
        if not (rest := below(key, self.key)):
            return None
        if not self.submodule:
            return key
        start = f"{escape(self.submodule)}."
        return join(self.key, rest[len(start) :]) if rest.startswith(start) else None


def find(frame: StoredFrame, part: str, wanted: Callable[[], list[str]] = list) -> Part:
    """Find a part as `locate` does, or else a PyTorch submodule such as "encoder.layers.0"."""
    try:
        return Part(locate(frame, part, wanted))
    except NotFoundError:
        if (found := _submodule(frame, part)) is None:
            if Builder(frame).root_in_its_file() == part:
                return Part()
            raise
    return found


def with_keys(frame: StoredFrame, keys: list[str]) -> Part:
    """Find the part of a frame that has some of these keys.

    An NNX module is stored as plain dicts, so only its keys tell where it is.
    """
    stored, tree = {spec.key for spec in frame.specs()}, frame.schema.tree
    every = ["", *(escape(step) for step, _ in nesting.children(tree))]
    fitting = [one for one in every if any(join(one, key) in stored for key in keys)]
    if len(fitting) > 1 and fitting[0]:
        if (named := nesting.model_key(tree)) in fitting:
            return Part(str(named))
        raise UsageError(
            f"{frame.title} has several such modules. Choose one of {text.listing(fitting)} "
            "with `part=`."
        )
    return Part(fitting[0] if fitting else "")


def _submodule(frame: StoredFrame, part: str) -> Part | None:
    paths: dict[Part, tuple[str, str]] = {}  # its path from the root, and within its module
    for spec in frame.schema.tensors:
        steps = spec.key.split("/")
        at = next((at for at, step in enumerate(steps) if "." in step), None)
        if at is not None and spec.role != EXTRA and not nesting.is_reserved(spec.key):
            above, inner = list(map(unescape, steps[:at])), unescape(steps[at]).split(".")
            for own in (inner[:count] for count in range(1, len(inner))):
                found = Part("/".join(steps[:at]), ".".join(own))
                paths[found] = ".".join(above + own), found.submodule
    wanted = part.replace("/", ".")
    spellings: list[Callable[[str], str]] = [str, without_wrappers]
    for side, spelled in itertools.product((0, 1), spellings):
        matches = [one for one, path in paths.items() if spelled(path[side]) == spelled(wanted)]
        if len({one.key for one in matches}) > 1:
            names = text.listing(join(one.key, one.submodule) for one in matches)
            raise UsageError(f"{frame.title} has several parts {part!r}. Choose one of {names}.")
        if matches and spelled(wanted):
            return matches[0]
    return None


def ties(frame: StoredFrame) -> dict[str, str]:
    """Map each later key of a shared tensor to the key that the tensor is stored under."""
    return {
        join(model.key, second): join(model.key, first)
        for model in frame.reader.models()
        if model.description
        for second, first in model.description.details.get("tied", {}).items()
    }


def ties_within(frame: StoredFrame, prefix: str) -> dict[str, str]:
    """Return the ties among the tensors of the submodel at `prefix`, keyed from there."""
    firsts: dict[str, str] = {}
    found = {}
    for second, first in ties(frame).items():
        if own := below(second, prefix):
            known = below(first, prefix) or firsts.setdefault(first, own)
            if known != own:
                found[own] = known
    return found


def _layer_names(frame: StoredFrame) -> Iterator[tuple[str, str]]:
    """Yield the key and the path of names of each layer that holds anything, if stored."""
    for model in frame.reader.models():
        names = {"": model.key}
        for layer in model.description.details.get("layers", ()) if model.description else ():
            above = names.get(layer["path"].rpartition("/")[0])
            if layer.get("key") and above is not None:
                names[layer["path"]] = join(above, layer.get("name", ""))
                yield join(model.key, layer["key"]), names[layer["path"]]


def locate(frame: StoredFrame, part: str, wanted: Callable[[], list[str]] = list) -> str:
    """Return the prefix that the keys of a part's tensors share.

    `part` is a path of keys in the dict that was appended, or of layers' names. `wanted` gives the
    keys of the target, if there is one.
    """
    specs, tied = [spec for spec in frame.schema.tensors if spec.role == WEIGHT], ties(frame)
    for prefix in ("/".join(map(escape, part.split("/"))), escape(part)):
        if any(below(key, prefix) for key in (*(one.key for one in frame.schema.tensors), *tied)):
            return prefix
    named = [key for key, name in _layer_names(frame) if f"/{name}".endswith(f"/{part}")]
    keys = {*(spec.key for spec in specs), *tied}
    for spec in (spec for spec in specs if f"/{part}/" in f"/{spec.name}"):
        if around := [key for key in named if below(spec.key, key)]:
            return around[-1]
        own = wanted()
        for one in own:
            prefix = spec.key.removesuffix(f"/{one}")
            if all(join(prefix, other) in keys for other in own):
                return prefix
        steps_below = f"/{spec.name}".rpartition(f"/{part}/")[2].count("/") + 1
        return "/".join(spec.key.split("/")[:-steps_below])
    if named:  # its tensors are all shared, or keep the names that they had before it was made
        return named[0]
    found = dict.fromkeys(re.split("[/.]", spec.name)[0] for spec in specs)
    raise NotFoundError(f"{frame.title} has no part {part!r}. It has: {text.listing(found)}.")


def weight_names(frame: StoredFrame, part: str) -> dict[str, str]:
    """Map the names of a part's weights within the part to their names in the frame."""
    by_name = {rest: name for name in frame if (rest := below(name, part))}
    if not by_name and (inner := _submodule(frame, part)):
        keys = ((inner.key_in_target(spec.key), spec.name) for spec in frame.specs())
        return {unescape(below(key, inner.key) or ""): name for key, name in keys if key}
    prefix = None
    if isinstance(frame.schema.tree, dict) or frame.schema.tree == "model":
        with contextlib.suppress(NotFoundError):
            prefix = locate(frame, part) if frame.reader.models() else None
    if not prefix:
        return by_name
    by_key, layers = {spec.key: spec for spec in frame.specs()}, dict(_layer_names(frame))
    own = [(spec, rest) for key, spec in by_key.items() if (rest := below(key, prefix))]
    names = [below(spec.name, part) or _tail(spec.name, rest) for spec, rest in own]
    specs = [spec for spec, _ in own]
    for key, first in ties(frame).items():
        if (rest := below(key, prefix)) and first in by_key and by_key[first] not in specs:
            specs.append(spec := by_key[first])
            owner = layers.get(key.rpartition("/")[0])
            name = join(owner, spec.name.rpartition("/")[2]) if owner else spec.name
            names.append(_tail(name, rest))
    renamed = unique_names([replace(s, name=name) for s, name in zip(specs, names, strict=True)])
    return {new.name: old.name for new, old in zip(renamed, specs, strict=True)}


def _tail(name: str, key: str) -> str:
    """Return as many of a name's last steps as the key has steps."""
    return "/".join(name.split("/")[-key.count("/") - 1 :])
