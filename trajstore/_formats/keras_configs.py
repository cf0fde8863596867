"""Reading a Keras config as plain JSON, with no Keras."""

import json
import re
from collections.abc import Iterator
from typing import Any

from trajstore._base.containers import SEQUENCES, leaves
from trajstore._base.types import checksum

# What differs between two builds of one architecture, or has a record of its own.
_INCIDENTAL = {"trainable", "compile_config", "build_config", "keras_version", "backend"}
_AUTOMATIC = re.compile(r"(keras_tensor|input(_layer)?|model|functional|tf\..*|.*_input)(_\d+)?")
_LOOKUPS = ("TextVectorization", "StringLookup", "IntegerLookup", "IndexLookup")


def objects(config: Any) -> Iterator[dict[str, Any]]:
    """Yield every JSON object in a config, outermost first."""
    waiting = [config]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield value
            waiting += reversed(value.values())
        elif isinstance(value, list | tuple):
            waiting += reversed(value)


def nodes(config: Any) -> list[dict[str, Any]]:
    """List the JSON objects in a config that stand for an instance or a function."""
    return [one for one in objects(config) if isinstance(one.get("class_name"), str)]


def arguments(node: dict[str, Any]) -> dict[str, Any]:
    inner = node.get("config")
    return inner if isinstance(inner, dict) else {}


def strings(config: Any) -> set[str]:
    values = [list(one.values()) for one in objects(config)]
    return {one for one in leaves(values, SEQUENCES) if isinstance(one, str)}


def detach(config: Any) -> None:
    """Remove from a config, in place, what is stored apart: compile settings, vocabulary files."""
    for node in nodes(config):
        node.pop("compile_config", None)
        if node["class_name"] in _LOOKUPS and isinstance(arguments(node).get("vocabulary"), str):
            node["config"]["vocabulary"] = None
            if "has_input_vocabulary" in node["config"]:
                node["config"]["has_input_vocabulary"] = False


def fingerprint(config: Any, *rest: Any) -> str:
    """Return a digest of an architecture, which ignores automatic names and what is frozen."""
    numbers: dict[Any, int] = {}
    for node in nodes(config):
        name = arguments(node).get("name")
        if isinstance(name, str) and _is_automatic(name, node["class_name"]):
            numbers.setdefault(name, len(numbers))
        if "shared_object_id" in node:
            numbers.setdefault(("shared", str(node["shared_object_id"])), len(numbers))

    def canonical(value: Any, field: str = "") -> Any:
        if field == "shared_object_id":
            return numbers.get(("shared", str(value)))
        if isinstance(value, dict):
            return {k: canonical(v, k) for k, v in value.items() if k not in _INCIDENTAL}
        if isinstance(value, list):
            return [canonical(item) for item in value]
        return [numbers[value]] if isinstance(value, str) and value in numbers else value

    return f"{checksum(json.dumps([canonical(config), *rest], sort_keys=True).encode()):016x}"


def _is_automatic(name: str, class_name: str) -> bool:
    letters = re.sub(r"_\d+$", "", name).replace("_", "")
    kind = class_name.rpartition(">")[2].replace("_", "").lower()
    return letters == kind or bool(_AUTOMATIC.fullmatch(name))
