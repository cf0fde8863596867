"""Loading into a Trainer what it cannot load from our checkpoint's folder by itself."""

import contextlib
import glob
import json
import os
import sys
from typing import Any

from trajstore._base import nesting, optional
from trajstore._base.keys import WRAPPER_STEPS
from trajstore._checkpoints.formats.hugging_face import (
    ADAPTER,
    LOOP,
    OUR_NOTES,
    PICKLED,
    WEIGHTS,
    shapes_of,
)
from trajstore._frameworks import loop_states
from trajstore._frameworks.capture import Capturer
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.restore import Restorer
from trajstore._frameworks.torch import optimizers
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.trees import Builder
from trajstore._history import memory
from trajstore._trainers import checkpoints, omitted_weights, sharded_state
from trajstore._trainers.checkpoints import CheckpointOrigin
from trajstore._trainers.transformers.internals import LOAD_MODEL


def _read_notes(folder: Any) -> Any:
    if not isinstance(folder, str | os.PathLike) or not os.path.isfile(
        os.path.join(folder, OUR_NOTES)
    ):
        return None
    with open(os.path.join(folder, OUR_NOTES), encoding="utf-8") as file:
        return json.load(file)


def notes_in(folder: Any) -> Resumed | None:
    """Read which frame a folder was made of, or return None if Trainer wrote it itself."""
    if (ours := _read_notes(folder)) is None:
        return None
    return Resumed(
        ours["frame"], ours["origin"], ours["ranks"], ours.get("setup"), ours.get("omitted", {})
    )


def load_what_was_passed_over(folder: Any, model: Any, title: str) -> None:
    """Load the weights if their names differ, as a compiled model's do. Trainer skips those."""
    is_compiled = any(WRAPPER_STEPS[0] in name for name in model.state_dict())
    notes = _read_notes(folder)
    omitted = omitted_weights.entries_of(model, notes.get("omitted", ()))
    is_unloaded = bool(omitted) and checkpoints.origin_in(folder) is not None
    if is_unloaded:
        unwrapped = TorchModule(model).unwrapped
        own = {unwrapped(name): name for name in model.state_dict() if name not in omitted}
        # One that a module makes anew for each state_dict is in the folder all the same.
        compared = set(map(unwrapped, omitted))
        weights = {k: v for k, v in _weights_in(os.fspath(folder)).items() if k not in compared}
        if weights.keys() == own.keys():
            model.load_state_dict({own[name]: one for name, one in weights.items()}, strict=False)
            return
    stored, own_shapes = (
        {name: shape for name, shape in shapes.items() if name not in omitted}
        for shapes in (notes["weights"], shapes_of(model.state_dict()))
    )
    if stored != own_shapes or is_compiled or is_unloaded:
        snapshot = Capturer(title).snapshot(_weights_in(os.fspath(folder)))
        Restorer(model).restore(memory.frame_of(title, "to resume from", snapshot))


def without_tensors(stored: Builder) -> None:
    """Leave out the model's and optimizer's tensors; each rank reads its own later."""
    heavy = tuple(f"{nesting.LOOP}/{name}/" for name in ("model", "optimizer"))
    for key, slot in stored.slots.items():
        if key.startswith(heavy) or not nesting.is_reserved(key):
            stored.stand_ins[slot] = None


def _origin_for(trainer: Any, folder: Any) -> CheckpointOrigin | None:
    """Return the frame behind a folder, but only if Trainer cannot load that by itself."""
    if (origin := checkpoints.origin_in(folder)) is None or origin.lacks_tensors:
        return origin
    is_sharded = trainer.is_fsdp_enabled or sharded_state.is_sharded(origin.archive, trainer.model)
    return origin if is_sharded else None


def load(trainer: Any, name: str, folder: Any, *rest: Any, **named: Any) -> None:
    """Do what the Trainer's method of this name does, in the way that our checkpoints need."""
    if _origin_for(trainer, folder) is not None:
        return  # each rank reads its own pieces when training begins
    if name == LOAD_MODEL and (origin := checkpoints.origin_in(folder)) is not None:
        if _read_notes(folder).get("omitted"):
            return  # they are loaded when training begins, by the names that the model has then
        # A subclass would look for files that only its own way of saving writes.
        weights = _weights_in(os.fspath(folder))
        if shapes_of(weights) == shapes_of(trainer.model.state_dict()):
            fixed = omitted_weights.compare_fixed(origin.archive, trainer.model, weights)
            loaded = {name: one for name, one in weights.items() if name not in fixed}
            trainer.model.load_state_dict(loaded, strict=False)
        return
    is_ours = name != LOAD_MODEL and _read_notes(folder) is not None
    with optimizers.keeping_dtypes(trainer.optimizer) if is_ours else contextlib.nullcontext():
        getattr(type(trainer), name)(trainer, folder, *rest, **named)


def load_from_archive(trainer: Any, folder: Any, storage_options: Any) -> Resumed | None:
    """Have each rank read its own pieces, or return None if Trainer has loaded the folder."""
    if (origin := _origin_for(trainer, folder)) is None:
        return None
    trained = sharded_state.Trained(trainer.model, [trainer.optimizer])
    with origin.opened(storage_options) as frame:
        found = loop_states.of_loop(frame, LOOP, trained.choose_pieces)
    assert found
    trained.load(frame.title, found[0]["model"], [found[0]["optimizer"]])
    trainer.lr_scheduler.load_state_dict(found[0]["scheduler"])
    return found[1]


def _weights_in(folder: str) -> Any:
    if os.path.isfile(path := os.path.join(folder, PICKLED)):
        return sys.modules["torch"].load(path, weights_only=True)
    paths = [os.path.join(folder, name) for name in (WEIGHTS, ADAPTER)]
    paths += sorted(glob.glob(os.path.join(glob.escape(folder), "*", ADAPTER)))
    return optional.load("safetensors.torch", "resuming").load_file(
        next(filter(os.path.isfile, paths))
    )
