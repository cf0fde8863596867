"""Which files of an existing folder belong to an earlier export, and go when a new one comes."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from trajstore._base import text
from trajstore._checkpoints.formats.hugging_face import OUR_NOTES, PROGRESS
from trajstore._storage.location import Location
from trajstore.errors import ExistingFileError

_WEIGHTS = re.compile(
    r"(?:pytorch_)?(model|adapter_model)(?:-[0-9]{5}-of-[0-9]{5})?\.(safetensors|bin)"
    r"(?:\.index\.json)?"
)
_TRAINER_STATE = re.compile(
    rf"(optimizer|scheduler|scaler)\.pt|rng_state(_[0-9]+)?\.pth|{PROGRESS}|{OUR_NOTES}"
)
_SAVED_MODEL = re.compile(
    r"(saved_model|fingerprint|keras_metadata)\.pb|variables/variables\.data-[0-9]+-of-[0-9]+"
)
_OF_ACCELERATE = re.compile(
    r"(pytorch_)?model|optimizer|scheduler|sampler|scaler|random_states|custom_checkpoint|dl_state"
)
_ADAPTER_CONFIG = "adapter_config.json"
STATUS = "trajstore_status.json"  # of a folder that follows a run


def of_transformers(out: Location, folder: str, new: Collection[str]) -> list[str]:
    """List the weights and the training state that would be loaded in place of the new files."""
    present = _files_near(folder, new)
    if not any(map(_WEIGHTS.fullmatch, present)):
        _refuse_replacing(out, present, new)
    outdated = [name for name in present if any(_gives_way(name, other) for other in new)]
    state = [name for name in present if _TRAINER_STATE.fullmatch(name) and name not in new]
    if OUR_NOTES in present:
        outdated += _state_that_we_wrote(folder).intersection(state)
    elif "optimizer.pt" in state and PROGRESS in present:
        raise _would_be_mixed(out, state)
    if _ADAPTER_CONFIG in present and _ADAPTER_CONFIG not in new:
        raise _would_be_mixed(out, [_ADAPTER_CONFIG])
    return outdated + [STATUS] * (STATUS in present)


def _state_that_we_wrote(folder: str) -> set[str]:
    with contextlib.suppress(ValueError, AttributeError, TypeError):  # the notes are not ours
        notes = json.loads(Path(folder, OUR_NOTES).read_bytes())
        return {OUR_NOTES, PROGRESS, *notes.get("files", ("optimizer.pt", "scheduler.pt"))}
    return set()


def of_accelerate(out: Location, folder: str, new: Collection[str]) -> list[str]:
    """Refuse a folder with files that `load_state` would read with the new ones. None has to go."""
    present = _files_near(folder, new)
    if not any(map(_WEIGHTS.fullmatch, present)):
        _refuse_replacing(out, present, new)
    if others := [name for name in present if _OF_ACCELERATE.match(name) and name not in new]:
        raise _would_be_mixed(out, others)
    return []


def of_saved_model(out: Location, folder: str, new: Collection[str]) -> list[str]:
    """List the files of an earlier SavedModel that a new one may not have."""
    present = _files_near(folder, new)
    if "saved_model.pb" not in present and any(not name.startswith(".") for name in present):
        raise ExistingFileError(f"{out}: it is a folder of other things. Choose another name.")
    return list(filter(_SAVED_MODEL.fullmatch, present))


def _files_near(folder: str, new: Collection[str]) -> list[str]:
    """List the files of those subfolders that the new files go into."""
    subfolders = {posixpath.dirname(name) for name in new}
    return [
        posixpath.join(subfolder, entry.name)
        for subfolder in sorted(subfolders)
        if os.path.isdir(path := os.path.join(folder, subfolder))
        for entry in list(os.scandir(path))
        if not entry.is_dir()
    ]


def _gives_way(old: str, new: str) -> bool:
    """Return whether both files hold one model's weights, and loading might prefer the old one."""
    (old_folder, old_name), (new_folder, new_name) = map(posixpath.split, (old, new))
    was, now = _WEIGHTS.fullmatch(old_name), _WEIGHTS.fullmatch(new_name)
    if not (was and now and old_folder == new_folder and was[1] == now[1]):
        return False
    return was[2] in ("safetensors", now[2])


def _refuse_replacing(out: Location, present: Collection[str], new: Collection[str]) -> None:
    if taken := sorted(set(present).intersection(new)):
        raise ExistingFileError(
            f"{out}: it is a folder of other things, without a model's weights, and the export "
            f"would replace its {text.listing(taken)}. Choose another name."
        )


def _would_be_mixed(out: Location, names: Collection[str]) -> ExistingFileError:
    return ExistingFileError(
        f"{out}: it holds {text.listing(names)} of other weights, which this export does not "
        "replace, and which would be loaded with the new ones. Move that away, or choose another "
        "folder."
    )
