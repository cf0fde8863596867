"""Storing a fit's hyperparameters without relabelling what was trained before it."""

import json
from collections.abc import Mapping
from typing import Any

from trajstore._history import attachments
from trajstore._history.writer import Writer
from trajstore._trainers import runs


def store(writer: Writer, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Add to the group's metadata, and return what this fit's frames must say otherwise."""
    if not metadata:
        return {}
    history = writer.history
    known = attachments.metadata_of_group(history.archive, history.group_name)
    if not (known and runs.has_training(history)):
        known = {}
    if new := {name: value for name, value in metadata.items() if name not in known}:
        attachments.update_metadata(writer, new, group=True)
    return _differing(known, {name: one for name, one in metadata.items() if name in known})


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(name), dict):
            found |= {name: inner} if (inner := _differing(old[name], value)) else {}
        elif name not in old or json.dumps(old[name]) != json.dumps(value):
            found[name] = value
    return found
