"""A Trainer's checkpoint folder, from the state that the callback stored."""

import glob
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from trajstore._adapters.capture import Capturer
from trajstore._adapters.restore import Restorer
from trajstore._base import nesting, optional, torch_values
from trajstore._base.keys import WRAPPER_STEPS
from trajstore._history import memory
from trajstore._history.trees import Builder
from trajstore._loops import checkpoints, sharding, states
from trajstore._loops.checkpoints import Origin
from trajstore._loops.states import Resumed

LOOP, PROGRESS, OUR_NOTES = "transformers", "trainer_state.json", "trajstore.json"
WEIGHTS, ADAPTER, PICKLED = "model.safetensors", "adapter_model.safetensors", "pytorch_model.bin"


def write_state(folder: str, state: Mapping[str, Any], resumed: Resumed) -> None:
    files = {f"{name}.pt": state[name] for name in ("optimizer", "scheduler", "scaler")}
    for rank, own in enumerate(resumed.ranks):
        name = f"rng_state_{rank}.pth" if len(resumed.ranks) > 1 else "rng_state.pth"
        files[name] = own and _random_states(states.from_text(own)["random"], len(resumed.ranks))
    for name, value in files.items():
        if value is not None:
            with open(os.path.join(folder, name), "wb") as file:
                sys.modules["torch"].save(value, file)
    ours = asdict(resumed) | {"weights": _shapes(state["model"])}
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


def _shapes(weights: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(getattr(one, "shape", ())) for name, one in weights.items()}


def resumed_from(folder: Any, model: Any, title: str) -> Resumed | None:
    """None if Trainer wrote that folder itself."""
    if not isinstance(folder, str | os.PathLike) or not os.path.isfile(
        os.path.join(folder, OUR_NOTES)
    ):
        return None
    with open(os.path.join(folder, OUR_NOTES), encoding="utf-8") as file:
        ours = json.load(file)
    # Trainer passes over weights whose names differ, as a compiled model's do.
    is_compiled = any(WRAPPER_STEPS[0] in name for name in model.state_dict())
    if ours.pop("weights") != _shapes(model.state_dict()) or is_compiled:
        snapshot = Capturer(title).snapshot(_weights_in(os.fspath(folder)))
        Restorer(model).restore(memory.frame_of(title, "to resume from", snapshot))
    return Resumed(**ours)


def without_tensors(stored: Builder) -> None:
    """For a hollow folder."""
    heavy = tuple(f"{nesting.LOOP}/{name}/" for name in ("model", "optimizer"))
    for key, slot in stored.slots.items():
        if key.startswith(heavy) or not nesting.is_reserved(key):
            stored.stand_ins[slot] = None


def _origin_for(trainer: Any, folder: Any) -> Origin | None:
    """If Trainer cannot load the folder by itself."""
    if (origin := checkpoints.origin_in(folder)) is None or origin.is_hollow:
        return origin
    is_sharded = trainer.is_fsdp_enabled or sharding.is_sharded(origin.archive, trainer.model)
    return origin if is_sharded else None


def keep_from_loading(trainer: Any) -> None:
    """It loads before it tells any callback that training begins."""
    for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler"):
        if hasattr(trainer, name):
            setattr(trainer, name, partial(_unless_ours, trainer, name))


def _unless_ours(trainer: Any, name: str, folder: Any, *rest: Any, **named: Any) -> None:
    if _origin_for(trainer, folder) is None:
        getattr(type(trainer), name)(trainer, folder, *rest, **named)


def load_from_archive(trainer: Any, folder: Any, storage_options: Any) -> Resumed | None:
    """Each rank reads its own pieces. None if Trainer has loaded the folder."""
    if (origin := _origin_for(trainer, folder)) is None:
        return None
    trained = sharding.Trained(trainer.model, [trainer.optimizer])
    with origin.opened(storage_options) as frame:
        found = states.of_loop(frame, LOOP, trained.choose_pieces)
    assert found
    trained.load(frame.title, found[0]["model"], [found[0]["optimizer"]])
    trainer.lr_scheduler.load_state_dict(found[0]["scheduler"])
    return found[1]


def _weights_in(folder: str) -> Any:
    if os.path.isfile(path := os.path.join(folder, PICKLED)):
        return sys.modules["torch"].load(path, weights_only=True)
    paths = [os.path.join(folder, name) for name in (WEIGHTS, ADAPTER)]
    paths += sorted(glob.glob(os.path.join(glob.escape(folder), "*", ADAPTER)))
    return optional.load("safetensors.torch", "this").load_file(next(filter(os.path.isfile, paths)))
