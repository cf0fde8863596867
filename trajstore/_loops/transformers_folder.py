"""A Trainer's checkpoint folder, from the state that the callback stored."""

import glob
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from trajstore._adapters.capture import Capturer
from trajstore._adapters.restore import Restorer
from trajstore._base import optional, torch_values
from trajstore._base.keys import WRAPPER_STEPS
from trajstore._history import memory
from trajstore._loops import states
from trajstore._loops.states import Resumed

LOOP, PROGRESS, _OURS = "transformers", "trainer_state.json", "trajstore.json"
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
    for name, value in ((PROGRESS, state["trainer_state"]), (_OURS, ours)):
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
    if not isinstance(folder, str | os.PathLike) or not os.path.isfile(os.path.join(folder, _OURS)):
        return None
    with open(os.path.join(folder, _OURS), encoding="utf-8") as file:
        ours = json.load(file)
    # Trainer passes over weights whose names differ, as a compiled model's do.
    is_compiled = any(WRAPPER_STEPS[0] in name for name in model.state_dict())
    if ours.pop("weights") != _shapes(model.state_dict()) or is_compiled:
        snapshot = Capturer(title).snapshot(_weights_in(os.fspath(folder)))
        Restorer(model).restore(memory.frame_of(title, "to resume from", snapshot))
    return Resumed(**ours)


def _weights_in(folder: str) -> Any:
    if os.path.isfile(path := os.path.join(folder, PICKLED)):
        return sys.modules["torch"].load(path, weights_only=True)
    paths = [os.path.join(folder, name) for name in (WEIGHTS, ADAPTER)]
    paths += sorted(glob.glob(os.path.join(glob.escape(folder), "*", ADAPTER)))
    return optional.load("safetensors.torch", "this").load_file(next(filter(os.path.isfile, paths)))
