"""A folder for `from_pretrained`, and for `Trainer` to resume from."""

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from trajstore._base import nesting, secret_files, text
from trajstore._base.on_disk import OnDisk, Values
from trajstore._base.types import STATE
from trajstore._checkpoints.formats import arrays, kept_files, peft_files, torch_files, torch_models
from trajstore._frameworks import loop_states
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch import pretrained, tensors, torch_values
from trajstore._frameworks.trees import UNREAD, Builder
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError

LOOP, PROGRESS, OUR_NOTES = "transformers", "trainer_state.json", "trajstore.json"
WEIGHTS, ADAPTER, PICKLED = "model.safetensors", "adapter_model.safetensors", "pytorch_model.bin"

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_OF_WEIGHTS = re.compile(r"\w*model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?")
_FOR_PYTORCH = {"format": "pt"}


# Takes the tensors, the file's path and its metadata.
WriteTensors = Callable[[Mapping[str, Values], str, Mapping[str, str]], None]


def write(
    frame: StoredFrame,
    folder: str,
    part: str | None,
    *,
    with_state: bool = True,
    write_tensors: WriteTensors = arrays.write_safetensors,
) -> None:
    with_state &= part is None
    whole = torch_models.with_any_state(frame) if with_state else frame
    if part is None and _is_its_folder(Builder(whole)):
        write_imported(whole, folder)
        return
    stored, loop = (
        Builder(whole),
        loop_states.of_loop(whole, LOOP, _without_reading_weights) if with_state else None,
    )
    model = torch_models.find(whole, part)
    kept = [one for one in _kept_files(stored) if not _OF_WEIGHTS.fullmatch(one)]
    configs = model.details.get("files", {})
    if not (configs or _CONFIG in kept or loop or frame.info.fields.fit is not None):
        raise UsageError(
            f"{frame.title} has no {_CONFIG}, so `from_pretrained` could not load it. Export it as "
            f"{WEIGHTS} into a folder that has one, or log the Hugging Face model itself."
        )
    for name in kept:
        kept_files.write_kept(stored, name, folder)
    for name, content in configs.items():
        with open(kept_files.inside(folder, name, frame.title), "wb") as file:
            file.write(secret_files.masked(name, peft_files.config_to_load(content).encode()))
    (_write_adapters if model.details.get("adapters") else _write_weights)(
        model, folder, write_tensors
    )
    if loop:
        write_state(folder, *loop)
    elif with_state and whole.info.has_state:
        text.warn(f"{frame.title}: its training state is not a Trainer's, so it is left out.")
    if not (configs or _CONFIG in kept):
        text.warn(f"{frame.title} has no {_CONFIG}, so `from_pretrained` cannot load the folder.")


def _without_reading_weights(stored: Builder) -> None:
    for slot in stored.frame.slots.values():
        stored.stand_ins[slot] = stored.frame.reader.unread(slot)


def _kept_files(stored: Builder) -> list[str]:
    """List the files that a frame keeps, except those of the training state."""
    names = (nesting.file_of(one.key) for one in stored.specs if one.role != STATE)
    return [name for name in names if name and name != PROGRESS]


def _write_weights(model: torch_models.Model, folder: str, write_tensors: WriteTensors) -> None:
    weights = model.state_dict(UNREAD)
    if all(
        isinstance(one, np.ndarray | OnDisk) and one.dtype != object for one in weights.values()
    ):
        own = _without_ties(weights, model.details.get("tied", ()))
        write_tensors(own, f"{folder}/{WEIGHTS}", _FOR_PYTORCH)
    else:  # extra state, or quantized tensors
        torch_files.write(model.state_dict("torch"), f"{folder}/{PICKLED}")


def _without_ties(weights: Mapping[str, Any], tied: Collection[str]) -> dict[str, Any]:
    """Leave out the tied weights that loading will tie again."""
    held = {id(one) for name, one in weights.items() if name not in tied}
    return {name: one for name, one in weights.items() if name not in tied or id(one) not in held}


def _write_adapters(model: torch_models.Model, folder: str, write_tensors: WriteTensors) -> None:
    weights, title = model.state_dict(UNREAD), model.frame.title
    for adapter, names in model.details["adapters"].items():
        own = {key: weights[name] for key, name in names.items() if name in weights}
        own |= peft_files.computed(model, adapter, [key for key in names if key not in own])
        if lacking := [key for key in names if key not in own]:
            raise UsageError(
                f"{title} does not hold {text.listing(lacking)} as PEFT saves it. Restore the "
                "frame into the model, and call its `save_pretrained`."
            )
        path = kept_files.inside(folder, pretrained.folder_of(adapter) + ADAPTER, title)
        write_tensors(own, path, _FOR_PYTORCH)


def _is_its_folder(stored: Builder) -> bool:
    kinds = stored.file_kinds()
    own = (name for name in kinds if _OF_WEIGHTS.fullmatch(name) or name.endswith(f"/{ADAPTER}"))
    has_weights = any(kinds[name] != "bytes" for name in own)
    return has_weights and bool(kinds.keys() & {_CONFIG, _ADAPTER_CONFIG, PROGRESS})


def is_resumable(frame: StoredFrame) -> bool:
    """Return whether a frame was imported from a Trainer's checkpoint, and has all of it."""
    stored = Builder(frame)
    kinds = stored.file_kinds()
    is_whole = isinstance(frame.origin, History) or frame.info.has_state  # an average is not
    has_all = all(map(stored.has_file, kinds))
    return _is_its_folder(stored) and PROGRESS in kinds and has_all and is_whole


def write_imported(frame: StoredFrame, folder: str) -> None:
    """Write the files of an imported checkpoint as they were, one at a time."""
    stored, resumes = Builder(frame), is_resumable(frame)
    # With this file and no optimizer, Trainer would go on as if nothing were missing.
    kinds = {name: one for name, one in stored.file_kinds().items() if resumes or name != PROGRESS}
    if resumes and _CONFIG in kinds and _write_with_current_names(stored, folder):
        kinds = {name: one for name, one in kinds.items() if not _OF_WEIGHTS.fullmatch(name)}
    write_files(stored, kinds, folder)


def write_files(stored: Builder, kinds: Mapping[str, str], folder: str) -> None:
    """Write those of an imported checkpoint's files that the frame has. `kinds` lists them."""
    frame = stored.frame
    for name in filter(stored.has_file, kinds):
        if kinds[name] == "bytes":
            kept_files.write_kept(stored, name, folder)
        elif kinds[name] == "safetensors":
            file = Builder(frame, UNREAD).file(name)
            path = kept_files.inside(folder, name, frame.title)
            arrays.write_safetensors(file["value"], path, file["metadata"])
        else:
            torch_files.write(
                Builder(frame).file(name)["value"], kept_files.inside(folder, name, frame.title)
            )


def _write_with_current_names(stored: Builder, folder: str) -> bool:
    """Write the weights under their current names if they have old ones; return whether so.

    Trainer saves some models under their first release's names, but resumes from the current ones.
    """
    frame = stored.frame
    model = pretrained.empty_model(stored.stored(nesting.file_key(_CONFIG, 0)).item())
    if model is None or not pretrained.has_old_names(model, frame, model.state_dict()):
        return False
    state = Builder(frame, "torch").value("")
    if (found := pretrained.with_current_names(type(model), model.config, state)) is None:
        text.warn(f"{frame.title}: its weights' names are not the model's, so Trainer skips some.")
        return False
    distinct = {tensors.identity(one): to_array(one) for one in found.values()}
    tied = {name: distinct[tensors.identity(one)] for name, one in found.items()}
    own = _without_ties(tied, pretrained.tied_names(model))
    arrays.write_safetensors(own, f"{folder}/{WEIGHTS}", _FOR_PYTORCH)
    return True


def write_state(folder: str, state: Mapping[str, Any], resumed: Resumed) -> None:
    files = {f"{name}.pt": state[name] for name in ("optimizer", "scheduler", "scaler")}
    for rank, own in enumerate(resumed.ranks):
        name = f"rng_state_{rank}.pth" if len(resumed.ranks) > 1 else "rng_state.pth"
        files[name] = own and _random_states(
            loop_states.from_text(own)["random"], len(resumed.ranks)
        )
    for name, value in files.items():
        if value is not None:
            with open(os.path.join(folder, name), "wb") as file:
                sys.modules["torch"].save(value, file)
    ours = asdict(resumed) | {"weights": shapes_of(state["model"])}
    ours["files"] = [name for name, value in files.items() if value is not None]
    for name, value in ((PROGRESS, state["trainer_state"]), (OUR_NOTES, ours)):
        with open(os.path.join(folder, name), "w", encoding="utf-8") as text:
            json.dump(value, text, default=lambda one: one.tolist())


def _random_states(stored: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    version, words, gauss = stored["python"]
    found = {"python": (version, tuple(words.tolist()), gauss), "numpy": stored["numpy"]}
    for device in ("cpu", "cuda"):
        if (own := stored.get(f"random/{device}")) is not None:
            found[device] = torch_values.to_torch(own)
    if "cuda" in found and ranks > 1:  # then Trainer expects one for each device
        found["cuda"] = [found["cuda"]] * sys.modules["torch"].cuda.device_count()
    return found


def shapes_of(weights: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(getattr(one, "shape", ())) for name, one in weights.items()}
