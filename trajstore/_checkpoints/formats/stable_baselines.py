"""The zips of Stable-Baselines3: state_dicts, and settings whose pickles stay text."""

import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trajstore._checkpoints.formats import pytorch, torch_files
from trajstore._checkpoints.formats.checkpoint import Checkpoint, Progress

MARK = "_stable_baselines3_version"


def read_zip(files: Sequence[Path]) -> Checkpoint:
    stored: dict[str, Any] = {}
    with zipfile.ZipFile(files[0]) as archive:
        for name in (one for one in archive.namelist() if one.endswith(".pth")):
            # With its dot, "policy.optimizer" would pass for a layer's weights.
            key = name.removesuffix(".pth").replace(".", "_")
            stored[key] = torch_files.load_safely(io.BytesIO(archive.read(name)), "cpu")
        stored["data"], stored[MARK] = json.loads(archive.read("data")), archive.read(MARK).decode()
    found = pytorch.of_value(files[0], stored)
    found.progress = peek(files)
    return found


def peek(files: Sequence[Path]) -> Progress:
    with zipfile.ZipFile(files[0]) as archive:
        step = json.loads(archive.read("data")).get("num_timesteps")
    return Progress(step=step if type(step) is int else None)
