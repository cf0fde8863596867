"""What goes into a file of PyTorch's, or a checkpoint of Lightning's."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from trajstore import _secrets
from trajstore._adapters.torch import pretrained
from trajstore._base import optional, text
from trajstore._base.nesting import CHECKPOINT, LIGHTNING_VERSION, file_key
from trajstore._export import models
from trajstore._history import trees
from trajstore._history.stored import StoredFrame
from trajstore._history.trees import Builder
from trajstore._loops import lightning_shards, states

LIGHTNING, OUR_KEY = lightning_shards.LOOP, lightning_shards.OUR_KEY
_LAYOUT = "2.0.0"  # by this, Lightning knows that there is nothing to migrate


def everything(frame: StoredFrame, part: str | None) -> Any:
    """As it was appended, or as its file had it."""
    if part is not None:
        return plain(frame, part)
    _tell_of_other_files(frame)
    return trees.tree(models.with_any_state(frame), "torch")


def _files(frame: StoredFrame) -> tuple[Builder, list[str]]:
    """Those of PyTorch's that were imported beside its main one."""
    stored = Builder(models.with_any_state(frame), "torch")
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
    """An imported file as it was; of anything else, the model's state_dict."""
    optional.load("torch", f"{frame.title}: exporting it for PyTorch")
    if part is not None:
        stored, others = _files(frame)
        return stored.file(part)["value"] if part in others else state_dict(frame, part)
    _tell_of_other_files(frame)
    whole = _imported(models.with_any_state(frame))
    return state_dict(frame, part) if whole is None or _is_lightnings(whole) else whole


def _is_lightnings(whole: Any) -> bool:
    return isinstance(whole, Mapping) and LIGHTNING_VERSION in whole


def state_dict(frame: StoredFrame, part: str | None) -> Any:
    optional.load("torch", f"{frame.title}: exporting it for PyTorch")
    found, stored = models.find(frame, part).state_dict("torch"), Builder(frame)
    if part is not None or "config.json" not in stored.file_kinds():
        return found
    # Hugging Face's files leave out tied weights, and may have older names.
    model = pretrained.empty_model(stored.stored(file_key("config.json", 0)).item())
    if model is None or found.keys() == model.state_dict().keys():
        return found
    if (current := pretrained.with_current_names(type(model), model.config, dict(found))) is None:
        text.warn(f"{frame.title}: its weights' names are not all those of {type(model).__name__}.")
    return current or found


def _imported(frame: StoredFrame) -> Mapping[str, Any] | None:
    optional.load("torch", f"{frame.title}: exporting it for PyTorch")
    whole: Mapping[str, Any] | None = Builder(frame).original()
    return _secrets.masked(whole)


def of_lightning(frame: StoredFrame) -> Mapping[str, Any] | None:
    """The checkpoint that Lightning itself made of this frame, if it did."""
    if (whole := _imported(frame)) is not None:
        return whole if _is_lightnings(whole) else None
    if (found := states.of_loop(frame, LIGHTNING)) is None:
        return None
    checkpoint = dict(found[0]["checkpoint"])
    settings = {key: one for key, one in checkpoint.items() if key.endswith("hyper_parameters")}
    return checkpoint | _secrets.masked(settings) | {OUR_KEY: asdict(found[1])}


def for_lightning(frame: StoredFrame, part: str | None) -> Mapping[str, Any]:
    if part is None and (own := of_lightning(models.with_any_state(frame))) is not None:
        return own
    model, fields = models.find(frame, part), frame.info.fields
    found = {"epoch": fields.epoch or 0, "global_step": fields.step or 0}
    if left_out := model.details.get("left_out"):
        text.warn(
            f"{frame.title} lacks the hyperparameters {text.listing(left_out)}, which are no plain "
            "values. Give them to `load_from_checkpoint`."
        )
    about = Builder(frame).decode(model.details.get(LIGHTNING)) or {}
    about = _secrets.masked(about) if about.get("hyper_parameters") else {}
    return found | {LIGHTNING_VERSION: _LAYOUT, "state_dict": state_dict(frame, part), **about}
