"""What Hugging Face's models need besides their state_dict, and the names in their files."""

import contextlib
import json
import os
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from trajstore import _secrets
from trajstore._base import optional
from trajstore._base.base_models import HUB, PATH, BaseName
from trajstore._frameworks.torch import tensors
from trajstore._frameworks.torch.distributed import shards

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")

# For each adapter, from a name in its file to that in the state_dict; None if it is computed.
Adapters = dict[str, dict[str, str | None]]
_DEEPEST_MODEL = 2  # levels of submodules that are searched, at each frame
_known: "weakref.WeakKeyDictionary[Any, tuple[list[str], Adapters]]" = weakref.WeakKeyDictionary()


def _is_a(model: Any, name: str) -> bool:
    packages = ("transformers.", "peft.")
    bases = (one for one in type(model).__mro__ if one.__module__.startswith(packages))
    return any(one.__name__ == name for one in bases)


def details(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's fields for the tree: its config files' text, and its adapters' names."""
    if _adapters(model):
        found = {"files": _adapter_configs(model), "adapters": adapter_names(model, state)}
        inner = model.get_base_model() if _is_a(model, "PeftModel") else model
        return found | ({"when_merged": own} if (own := _of_transformers(inner)) else {})
    nested = {path: _adapter_configs(one) for path, one in _peft_models(model)}
    found = _of_transformers(model) or _inner_models(model)
    return found | ({"inner_files": nested} if nested else {})


def _inner_models(module: Any) -> dict[str, Any]:
    """Describe the Transformers models that a module holds, as an averaged copy does, by path."""
    found: dict[str, Any] = {}
    waiting = list(module.named_children()) if "transformers.modeling_utils" in sys.modules else []
    for path, one in waiting:
        if _adapters(one):
            continue
        if own := _of_transformers(one):
            found[path] = own
        elif path.count(".") < _DEEPEST_MODEL:
            waiting += [(f"{path}.{name}", child) for name, child in one.named_children()]
    return {"inner_models": found} if found else {}


def _adapter_configs(model: Any) -> dict[str, str]:
    return _as_text(
        {
            f"{folder_of(name)}adapter_config.json": model.peft_config[own].to_dict()
            | {"inference_mode": True}
            for name, own in _adapters(model).items()
        }
    )


def _peft_models(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield the models with adapters that a module is or holds, each with its path."""
    if (peft_model := getattr(sys.modules.get("peft"), "PeftModel", None)) is not None:
        for path, one in module.named_modules():
            if isinstance(one, peft_model) or vars(one).get("_hf_peft_config_loaded"):
                yield path, one


def _of_transformers(model: Any) -> dict[str, Any]:
    if not _is_a(model, "PreTrainedModel"):
        return {}
    own = next(one for one in type(model).__mro__ if not one.__name__.startswith("FSDP"))
    config = json.loads(model.config.to_json_string()) | {"architectures": [own.__name__]}
    files = {"config.json": config | {"dtype": str(model.dtype).removeprefix("torch.")}}
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = json.loads(model.generation_config.to_json_string())
    return {"files": _as_text(files), "tied": tied_names(model)}


def _adapters(model: Any) -> dict[str, str]:
    """Map each adapter's name in a saved folder to its name in the model.

    Transformers' own adapter goes to the folder's root, as "default", if it is the only one.
    """
    if _is_a(model, "PeftModel"):
        return {name: name for name in model.peft_config}
    if not (_is_a(model, "PreTrainedModel") and getattr(model, "_hf_peft_config_loaded", False)):
        return {}
    return {"default" if len(model.peft_config) == 1 else one: one for one in model.peft_config}


def base_of(module: Any) -> BaseName | None:
    """Return where a PEFT model, or the first one within a module, has loaded its base from."""
    config = next((getattr(one, "config", None) for _, one in _peft_models(module)), None)
    if not (name := str(getattr(config, "_name_or_path", ""))):
        return None
    if os.path.isdir(name):
        return BaseName(PATH, name)
    return BaseName(HUB, name, getattr(config, "_commit_hash", None))


def active_adapter(model: Any) -> str:
    active = model.active_adapters
    own = (active() if callable(active) else active)[0]
    return next(name for name, one in _adapters(model).items() if one == own)


def tied_names(model: Any) -> list[str]:
    """List the names of the weights that `from_pretrained` ties to others."""
    if hasattr(model, "all_tied_weights_keys"):
        return list(model.all_tied_weights_keys)
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    return list(model._tied_weights_keys or ()) if is_tied else []


def empty_model(config: bytes) -> Any:
    """Build a config's model on the meta device; None unless Transformers itself has the class."""
    with contextlib.suppress(Exception):
        fields = json.loads(config)
        library = optional.load("transformers", "reading this frame")
        kind = getattr(library, fields["architectures"][0])
        if issubclass(kind, library.PreTrainedModel):
            with torch.device("meta"), torch.random.fork_rng([]):
                return kind(kind.config_class.from_dict(fields))
    return None


def folder_of(adapter: str) -> str:
    return "" if adapter == "default" else f"{adapter}/"


def _as_text(files: Mapping[str, Any]) -> dict[str, str]:
    def plain(value: Any) -> Any:
        return sorted(value) if isinstance(value, set) else str(value)

    return {
        name: json.dumps(_secrets.masked(one), indent=2, default=plain)
        for name, one in files.items()
    }


def adapter_names(model: Any, state: Mapping[str, Any]) -> Adapters:
    """Work out the adapters' names from the model's `state`, which it would gather if asked."""
    if not (adapters := _adapters(model)):
        return {}
    if model not in _known or _known[model][0] != list(state):
        _known[model] = (
            list(state),
            {name: _names(model, state, own) for name, own in adapters.items()},
        )
    return _known[model][1]


def _names(model: Any, state: Mapping[str, Any], adapter: str) -> dict[str, str | None]:
    # PEFT would gather a sharded tensor. Only its name matters, so one value stands for it.
    state = {
        name: torch.empty(()).expand(one.shape) if shards.is_distributed(one) else one
        for name, one in state.items()
    }
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        saved = sys.modules["peft"].get_peft_model_state_dict(
            model, dict(state), adapter, save_embedding_layers=_saves_embeddings(model, adapter)
        )
    own = [(name, one) for name, one in state.items() if isinstance(one, torch.Tensor)]
    by_identity = {tensors.identity(one): name for name, one in reversed(own)}
    prompts = [(name, one) for name, one in own if name.startswith(f"prompt_encoder.{adapter}.")]
    start = "" if _is_a(model, "PeftModel") else "base_model.model."
    return {
        start + key: by_identity.get(tensors.identity(value))
        or next((name for name, one in prompts if torch.equal(one, value.to(one.device))), None)
        for key, value in saved.items()
    }


def _saves_embeddings(model: Any, adapter: str) -> bool:
    """Return whether an adapter's file has the embeddings: if they are adapted or were resized.

    This is PEFT's own rule, without its request to the hub.
    """
    config = model.peft_config[adapter]
    if {"embed_tokens", "lm_head"} & set(getattr(config, "target_modules", None) or ()):
        return True
    with contextlib.suppress(Exception):  # its base has no config at hand
        name, own = config.base_model_name_or_path, model.config
        path = sys.modules["transformers.utils"].cached_file(
            name, "config.json", local_files_only=True
        )
        return bool(type(own).from_json_file(path).vocab_size != own.vocab_size)
    return False


def has_old_names(model: Any, stored: Any, own: Any) -> bool:
    """Return whether a Transformers model and its file each have names that the other lacks.

    `save_pretrained` writes some models as their first release had them.
    """
    return _is_a(model, "PreTrainedModel") and bool(
        set(stored) - set(own) and set(own) - set(stored)
    )


def with_current_names(kind: Any, config: Any, state: dict[str, Any]) -> dict[str, Any] | None:
    """Rename a state as `from_pretrained` does. Return None if any is left over or missing."""
    logging = sys.modules["transformers"].logging
    level = logging.get_verbosity()
    with contextlib.suppress(Exception), torch.random.fork_rng([]), contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, level)
        logging.set_verbosity_error()
        dtype = next(one.dtype for one in state.values() if one.is_floating_point())
        model, left = kind.from_pretrained(
            None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
        )
        if not any(left.values()):
            return dict(model.state_dict())
    return None
