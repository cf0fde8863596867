"""What callbacks do during a fit outside their own state: to layers' settings, and to files."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from trajstore._base import text
from trajstore._frameworks.keras.structure import outline

Settings = dict[str, dict[str, Any]]  # by a layer's path and class


def _layers(model: Any) -> dict[str, Any]:
    return {f"{path} {type(layer).__name__}": layer for path, layer in outline(model)}


def settings(model: Any) -> Settings:
    """Collect the layers' settings that a callback may change, such as a dropout rate."""
    return {
        place: {
            name: value
            for name, value in {**vars(layer), "trainable": layer.trainable}.items()
            if type(value) is float or name == "trainable"
        }
        for place, layer in _layers(model).items()
    }


def changed_settings(before: Settings, model: Any) -> Settings:
    found = {
        place: {k: v for k, v in now.items() if before.get(place, {}).get(k, v) != v}
        for place, now in settings(model).items()
    }
    return {place: changes for place, changes in found.items() if changes}


def set_settings(model: Any, changes: Settings) -> None:
    wanted = {place: own | changes.get(place, {}) for place, own in settings(model).items()}
    for place, layer in _layers(model).items():  # parents first, as freezing one freezes all below
        for name, value in wanted[place].items():
            if getattr(layer, name) != value:
                setattr(layer, name, value)


def _digest(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def checkpoints(callbacks: Iterable[Any]) -> dict[str, str]:
    """Return the digests of the files that `ModelCheckpoint`s keep under a fixed name."""
    found = {str(one.filepath): _digest(str(one.filepath)) for one in callbacks}
    return {path: digest for path, digest in found.items() if digest}


def check_checkpoints(title: str, stored: Mapping[str, str], callbacks: Iterable[Any]) -> None:
    for path, digest in checkpoints(callbacks).items():
        if stored.get(path, digest) != digest:
            text.warn(
                f"{title}: a finished fit is skipped, but its checkpoint {path} has been written "
                "over since, so loading that gives another fit's weights. Give each fit its own "
                "file, or restore `run.best(...)` from the archive."
            )
