"""What PEFT saves of an adapter that is not in the model's state_dict as such."""

import json
from collections.abc import Sequence
from typing import Any

from trajstore._base import optional
from trajstore._base.on_disk import Values
from trajstore._checkpoints.formats.torch_models import Model
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch import pretrained
from trajstore._frameworks.trees import UNREAD

_PROMPT = "prompt_embeddings"
_ENCODERS = {"P_TUNING": "PromptEncoder", "PREFIX_TUNING": "PrefixEncoder"}


def config_to_load(content: str) -> str:
    """Return a config file's text as it fits the exported tensors.

    AdaLoRA's are written at their full rank, at which the pruned directions are 0.
    """
    config = json.loads(content)
    if config.get("peft_type") != "ADALORA":
        return content
    return json.dumps(config | {"rank_pattern": None}, indent=2)


def computed(model: Model, adapter: str, keys: Sequence[str]) -> dict[str, Values]:
    """Return those of an adapter's tensors that can be worked out from the frame, by key."""
    if not keys:
        return {}
    files = model.details["files"]
    config = json.loads(files[f"{pretrained.folder_of(adapter)}adapter_config.json"])
    if config["peft_type"] in _ENCODERS and _PROMPT in keys:
        return {_PROMPT: _prompt(model, adapter, config)}
    weights = model.state_dict(UNREAD) if config["peft_type"] == "ADALORA" else {}
    return {key: weights[name] for key in keys if (name := f"{key}.{adapter}") in weights}


def _prompt(model: Model, adapter: str, fields: dict[str, Any]) -> Values:
    """Run a prompt's encoder, since PEFT saves only what that gives."""
    purpose = f"{model.frame.title}: exporting its prompt"
    peft, torch = optional.load("peft", purpose), optional.load("torch", purpose)
    config = peft.get_peft_config(fields | {"inference_mode": False})
    with torch.device("meta"):
        encoder = getattr(peft, _ENCODERS[fields["peft_type"]])(config)
    start = f"prompt_encoder.{adapter}."
    weights = model.state_dict("torch").items()
    own = {name.removeprefix(start): one for name, one in weights if name.startswith(start)}
    encoder.load_state_dict(own, assign=True)
    with torch.no_grad():
        return to_array(encoder.eval()(torch.arange(len(own["embedding.weight"]))[None])[0])
