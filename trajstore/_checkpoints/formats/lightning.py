"""Lightning's .ckpt files. They are read like any other file of PyTorch's."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from trajstore import _secrets
from trajstore._base import text
from trajstore._base.nesting import LIGHTNING_VERSION
from trajstore._checkpoints.formats import pytorch, torch_models
from trajstore._frameworks import loop_states
from trajstore._frameworks.trees import Builder
from trajstore._history.stored import StoredFrame

LOOP, OUR_KEY = "lightning", "trajstore"
_LAYOUT = "2.0.0"  # by this, Lightning knows that there is nothing to migrate


def of_lightning(frame: StoredFrame) -> Mapping[str, Any] | None:
    """Return the checkpoint that Lightning itself made of this frame, or None."""
    if (whole := pytorch.as_imported(frame)) is not None:
        return whole if pytorch.is_of_lightning(whole) else None
    if (found := loop_states.of_loop(frame, LOOP)) is None:
        return None
    checkpoint = dict(found[0]["checkpoint"])
    settings = {key: one for key, one in checkpoint.items() if key.endswith("hyper_parameters")}
    return checkpoint | _secrets.masked(settings) | {OUR_KEY: asdict(found[1])}


def for_lightning(frame: StoredFrame, part: str | None) -> Mapping[str, Any]:
    if part is None and (own := of_lightning(torch_models.with_any_state(frame))) is not None:
        return own
    model, fields = torch_models.find(frame, part), frame.info.fields
    found = {"epoch": fields.epoch or 0, "global_step": fields.step or 0}
    if left_out := model.details.get("left_out"):
        text.warn(
            f"{frame.title} lacks the hyperparameters {text.listing(left_out)}, which are no plain "
            "values. Give them to `load_from_checkpoint`."
        )
    about = Builder(frame).decode(model.details.get(LOOP)) or {}
    about = _secrets.masked(about) if about.get("hyper_parameters") else {}
    return found | {
        LIGHTNING_VERSION: _LAYOUT,
        "state_dict": pytorch.state_dict(frame, part),
        **about,
    }
