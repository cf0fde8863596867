"""PyTorch's and Lightning's checkpoints: one nested value, with the weights somewhere in it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trajstore import _secrets
from trajstore._base import optional, text
from trajstore._base.keys import escape, join
from trajstore._base.nesting import (
    CHECKPOINT,
    LIGHTNING_VERSION,
    MODEL_KEYS,
    STATES,
    Reference,
    file_key,
)
from trajstore._base.types import STATE
from trajstore._checkpoints.formats import sorting, torch_files, torch_models
from trajstore._checkpoints.formats.checkpoint import Checkpoint, Progress
from trajstore._frameworks import stateful, trees
from trajstore._frameworks.binding import Binding, Stateful
from trajstore._frameworks.torch import pretrained
from trajstore._frameworks.tree import Walk
from trajstore._frameworks.trees import Builder
from trajstore._history.stored import StoredFrame

_EPOCHS = ("epoch", "current_epoch")
_STEPS = ("global_step", "step", "iteration", "iter", "iter_num", "num_updates", "global_steps")
_NOTHING = object()


def read_torch(files: Sequence[Path]) -> Checkpoint:
    if len(files) == 1:
        return of_value(files[0], torch_files.load(files[0]))
    shards = {path.name: torch_files.load(path, lazily=True) for path in files}
    weights = {name: one for shard in shards.values() for name, one in shard.items()}
    if len(weights) < sum(map(len, shards.values())):
        raise ValueError("two shards hold the same name")
    walk = Walk(str(files[0]), weights)
    own = {
        file: {"kind": "torch", "value": {name: Reference(escape(name)) for name in shard}}
        for file, shard in shards.items()
    }
    return Checkpoint(walk.bindings, walk.shape, files=own)


def peek(files: Sequence[Path]) -> Progress:
    return progress_of(files[0], torch_files.load(files[0], lazily=True))


def of_value(path: Path, stored: Any) -> Checkpoint:
    if not isinstance(stored, Mapping) and type(stored) not in (list, tuple):
        raise ValueError(f"expected a state_dict, found {type(stored).__name__}")
    secrets: set[str] = set()
    stored = _secrets.masked(stored, secrets)
    entries = stored if isinstance(stored, Mapping) else dict(enumerate(stored))
    if sorting.is_state("", entries) and not any(map(sorting.is_state_dict, entries.values())):
        raise ValueError("it holds training state, but no weights")
    weights = _weights(stored, is_root=True)
    weights, root = {} if weights is _NOTHING else weights, None
    if isinstance(weights, dict) and len(weights) == 1:
        ((only, inner),) = weights.items()
        if isinstance(inner, dict) and (only in MODEL_KEYS or entries is not stored):
            weights, root = inner, only
    walk = Walk(str(path), weights)
    found = Checkpoint(
        walk.bindings, walk.shape, progress=progress_of(path, stored), secrets=secrets
    )
    rest = _Rest(found).of(stored, weights if root is None else {root: weights}, "", "", root)
    found.files[path.name], found.main = {"kind": "torch", "value": rest}, path.name
    plain = _plain_values(stored, weights if root is None else {}) if entries is stored else {}
    found.metadata = {name: one for name, one in plain.items() if not isinstance(one, float)}
    return found


def _weights(value: Any, is_root: bool = False) -> Any:
    """Return the part of a value that is weights: the value itself if it has nothing else."""
    if isinstance(value, list | tuple):
        if not sorting.has_tensors(value, least_rank=1):  # a list of losses is none
            return _NOTHING
        found = _weights(dict(enumerate(value)))
        is_whole = found is not _NOTHING and len(found) == len(value)
        return value if is_whole and all(found[at] is value[at] for at in found) else found
    if not isinstance(value, Mapping):
        return value if sorting.is_tensor(value) else _NOTHING
    is_module, found = sorting.is_state_dict(value), {}
    for key, item in value.items():
        if is_module and ("." in str(key) or key == "_extra_state"):
            found[key] = item
        elif is_root and LIGHTNING_VERSION in value and "hyper_parameters" in str(key):
            continue
        elif not sorting.is_state(key, item) and (own := _weights(item)) is not _NOTHING:
            found[key] = own
    if is_root and any(isinstance(item, dict) for item in found.values()):
        found = {key: one for key, one in found.items() if getattr(one, "ndim", None) != 0}
    if len(found) == len(value) and all(found[key] is value[key] for key in found):
        return value if found else _NOTHING
    return found or _NOTHING


class _Rest:
    """Packs a checkpoint's state, and replaces that and the weights with references."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def of(self, value: Any, weights: Any, key: str, path: str, root: Any = None) -> Any:
        """Return `value` with references in place of its weights and state.

        `key` is the key of `weights` in the frame. The entry named `root` becomes the frame's root.
        """
        if weights is value:
            return Reference(key)
        if not isinstance(value, dict) and (
            weights is _NOTHING or type(value) not in (list, tuple)
        ):
            return value
        made: Any = copy.copy(value) if isinstance(value, dict) else list(value)
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            own = _NOTHING if weights is _NOTHING else weights.get(step, _NOTHING)
            below = join(path, str(step))
            if (
                own is _NOTHING
                and sorting.is_state(step, item)
                and (isinstance(value, dict) or not path)
            ):
                self._checkpoint.bindings += pack_state(item, below)
                self._checkpoint.state.append(below)
                made[step] = Reference(state_key(below))
            else:
                at = "" if root is not None and step == root else join(key, escape(step))
                made[step] = self.of(item, own, at, below)
        return tuple(made) if isinstance(value, tuple) else made


def state_key(name: str) -> str:
    return join(STATES, escape(name))


def pack_state(value: Any, name: str) -> list[Binding]:
    return stateful.pack(Stateful(lambda: value), state_key(name), name, STATE)


def _plain_values(stored: Mapping[Any, Any], weights: Mapping[Any, Any]) -> dict[str, Any]:
    found = {str(key): sorting.plain(one) for key, one in stored.items() if key not in weights}
    return {name: one for name, one in found.items() if isinstance(one, int | float | str)}


def progress_of(path: Path, stored: Any) -> Progress:
    if not isinstance(stored, Mapping):
        return Progress()
    is_flat = not any(isinstance(one, Mapping) for one in stored.values())
    plain = _plain_values(
        stored, {k: v for k, v in stored.items() if is_flat and sorting.is_tensor(v)}
    )
    epoch, step = (
        next((plain[key] for key in keys if type(plain.get(key)) is int and plain[key] >= 0), None)
        for keys in (_EPOCHS, _STEPS)
    )
    metrics = {name: one for name, one in plain.items() if isinstance(one, float)}
    found = Progress(epoch, step, metrics)
    return (
        _of_lightning(path, stored, found)
        if LIGHTNING_VERSION in stored and step is not None
        else found
    )


def _of_lightning(path: Path, stored: Mapping[str, Any], found: Progress) -> Progress:
    metrics, loop = dict(found.metrics), stored.get("loops", {}).get("fit_loop", {})
    for callback in stored.get("callbacks", {}).values():
        for file, score in (callback.get("best_k_models") or {}).items():
            is_its_own = file.replace("\\", "/").rpartition("/")[2] == path.name
            if is_its_own and callback.get("monitor"):
                metrics[callback["monitor"]] = float(sorting.plain(score))
    batches = loop.get("epoch_loop.batch_progress", {})
    manual = loop.get("epoch_loop.manual_optimization.optim_step_progress", {})
    # Its loggers count the batches that stepped, however many optimizers did.
    steps = (
        batches["total"]["processed"] if manual.get("total", {}).get("completed") else found.step
    )
    epochs = loop.get("epoch_progress", {}).get("current", {})
    is_over = bool(epochs) and epochs["completed"] == epochs["started"] > 0  # saved after the fit
    epoch = found.epoch - 1 if found.epoch and is_over else found.epoch
    ends = bool(batches.get("is_last_batch"))
    return replace(
        found, epoch=epoch, metrics=metrics, logged_step=(steps or 0) - 1, ends_epoch=ends
    )


def everything(frame: StoredFrame, part: str | None) -> Any:
    """Return the whole frame as it was appended or imported, or only its `part`."""
    if part is not None:
        return plain(frame, part)
    _tell_of_other_files(frame)
    return trees.tree(torch_models.with_any_state(frame), "torch")


def _files(frame: StoredFrame) -> tuple[Builder, list[str]]:
    """Return the frame's builder, and the PyTorch files imported beside the main one."""
    stored = Builder(torch_models.with_any_state(frame), "torch")
    kinds = stored.file_kinds()
    main = stored.settings(CHECKPOINT).get("main") if kinds else None
    others = (name for name in kinds if main and name != main and kinds[name] == "torch")
    return stored, list(filter(stored.has_file, others))


def _tell_of_other_files(frame: StoredFrame) -> None:
    if others := _files(frame)[1]:
        text.warn(
            f"{frame.title} also holds {text.listing(others)}. To get one, export it with that "
            "name as `part`."
        )


def plain(frame: StoredFrame, part: str | None) -> Any:
    """Return an imported PyTorch file's value as it was, and otherwise the model's state_dict."""
    optional.load("torch", f"{frame.title}: exporting it for PyTorch")
    if part is not None:
        stored, others = _files(frame)
        return stored.file(part)["value"] if part in others else state_dict(frame, part)
    _tell_of_other_files(frame)
    whole = as_imported(torch_models.with_any_state(frame))
    return state_dict(frame, part) if whole is None or is_of_lightning(whole) else whole


def is_of_lightning(whole: Any) -> bool:
    return isinstance(whole, Mapping) and LIGHTNING_VERSION in whole


def state_dict(frame: StoredFrame, part: str | None) -> Any:
    optional.load("torch", f"{frame.title}: exporting it for PyTorch")
    found, stored = torch_models.find(frame, part).state_dict("torch"), Builder(frame)
    if part is not None or "config.json" not in stored.file_kinds():
        return found
    # Hugging Face's files leave out tied weights, and may have older names.
    model = pretrained.empty_model(stored.stored(file_key("config.json", 0)).item())
    if model is None or found.keys() == model.state_dict().keys():
        return found
    if (current := pretrained.with_current_names(type(model), model.config, dict(found))) is None:
        text.warn(f"{frame.title}: its weights' names are not all those of {type(model).__name__}.")
    return current or found


def as_imported(frame: StoredFrame) -> Mapping[str, Any] | None:
    optional.load("torch", f"{frame.title}: exporting it for PyTorch")
    whole: Mapping[str, Any] | None = Builder(frame).original()
    return _secrets.masked(whole)
