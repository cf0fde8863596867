"""Opening a base that is a Hub model in the local cache, a folder or a safetensors file."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from trajstore._base import optional
from trajstore._base.on_disk import OnDisk
from trajstore._base.paths import stays_inside
from trajstore._formats import safetensors

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WEIGHTS = "model.safetensors", "diffusion_pytorch_model.safetensors"
_REVISION = re.compile(r"\w[\w-]*([./][\w-]+)*")


def open_path(path: str) -> dict[str, OnDisk]:
    if os.path.isdir(path):
        return _open_folder(Path(path))
    if not os.path.isfile(path):
        raise FileNotFoundError("it does not exist")
    return safetensors.read(Path(path))[0]


def _open_folder(folder: Path) -> dict[str, OnDisk]:
    names = _weight_files(lambda name: (folder / name).is_file())
    if not names:
        raise ValueError(f"it has no {_WEIGHTS[0]}")
    if names[0].endswith(".json"):
        names = sorted(set(json.loads((folder / names[0]).read_bytes())["weight_map"].values()))
    if not all(stays_inside(name) and (folder / name).is_file() for name in names):
        raise ValueError("some of the files that its index lists are missing")
    return {k: one for name in names for k, one in safetensors.read(folder / name)[0].items()}


def _weight_files(exists: Callable[[str], object]) -> list[str]:
    return [name + end for name in _WEIGHTS for end in ("", ".index.json") if exists(name + end)]


def cached_folder(name: str, revision: str | None) -> str:
    """Return a Hub model's folder in the local cache. It is named after the commit.

    This sends no request.
    """
    if not (HUB_NAME.fullmatch(name) and _REVISION.fullmatch(revision or "main")):
        raise ValueError("that is no name of a Hub model")
    hub = optional.load("huggingface_hub", "a base from the Hub")

    def cached(file: str) -> str | None:
        path = hub.try_to_load_from_cache(name, file, revision=revision)
        return path if isinstance(path, str) else None

    if not (files := _weight_files(cached)):
        raise FileNotFoundError(f"its {_WEIGHTS[0]} is not in this machine's Hugging Face cache")
    return os.path.dirname(cached(files[0]) or "")
