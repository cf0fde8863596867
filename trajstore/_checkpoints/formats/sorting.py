"""Telling a checkpoint's weights from its training state, by content as well as by name."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from trajstore._base.containers import leaves
from trajstore._base.on_disk import OnDisk
from trajstore._frameworks.torch import torch_values

_STATE_NAMES = re.compile(
    r"(^|_)(optim\w*|opt(?-i:[A-Z]\w*)?|sched\w*|scaler|rngs?|random_states?|callbacks|loops)(_|$)",
    re.IGNORECASE,
)
_FLAT_STATE = re.compile(
    r"^(optimi[sz]er\w*|opt_state)[./]|[./](exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer)$"
)
_OF_A_LAYER = {"kernel", "embedding", "weight", "bias"}
# Keys that mark an optimizer, a scheduler, a gradient scaler, NumPy's generator or optax's Adam.
_STATE_FIELDS = [
    {"param_groups"},
    {"last_epoch"},
    {"growth_factor"},
    {"bit_generator"},
    {"exp_avg"},
    {"count", "mu"},
]
# The complete set of keys of each of optax's other states.
_OPTAX = [
    *({name} for name in ("trace", "nu", "sum_of_squares", "count", "inner_state", "inner_states")),
    *({"mu", "nu"}, {"e_g", "e_x"}, {"count", "v_row", "v_col", "v"}, {"count", "ema"}),
]
_GENERATOR_BYTES = 5056  # PyTorch's on the CPU


def is_tensor(value: Any) -> bool:
    return isinstance(value, OnDisk) or torch_values.is_tensor(value)


def has_tensors(value: Any, least_rank: int = 0) -> bool:
    return any(is_tensor(one) and one.ndim >= least_rank for one in leaves(value))


def is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    dotted = (item for key, item in value.items() if "." in str(key))
    return hasattr(value, "_metadata") or any(map(has_tensors, dotted))


def is_state(key: Any, value: Any) -> bool:
    is_named = bool(_STATE_NAMES.search(str(key)))
    if is_tensor(value) or isinstance(value, np.ndarray):
        is_bytes = str(value.dtype).endswith("uint8") and value.ndim == 1
        is_its_size = tuple(value.shape) == (_GENERATOR_BYTES,)
        return is_bytes and "." not in str(key) and (is_named or is_its_size)
    if isinstance(value, Mapping):
        is_flattened = any(str(name).startswith("param_groups.") for name in value)
        if is_flattened or any(fields <= value.keys() for fields in _STATE_FIELDS):
            return True
        # "opt" is also a model, and a script's options.
        is_model = is_state_dict(value) or bool(_OF_A_LAYER & value.keys())
        return is_named and not is_model and (key != "opt" or has_tensors(value))
    if isinstance(value, list | tuple):
        is_numpys = bool(value) and isinstance(value[0], str) and value[0] == "MT19937"
        return is_named or is_numpys or any(is_state("", item) for item in value[:64])
    return False


def is_of_optax(value: Any) -> bool:
    if isinstance(value, list):
        parts = [one for one in value if one not in (None, [], {}, ())]
        return bool(parts) and all(is_of_optax(one) or is_state("", one) for one in parts)
    return isinstance(value, Mapping) and set(value) in _OPTAX


def flat_state(names: Collection[str]) -> list[str]:
    """Return the names in a flat file that are training state, unless all of them would be."""
    found = [name for name in names if _FLAT_STATE.search(name)]
    return found if len(found) < len(names) else []


def plain(value: Any) -> Any:
    """Return a scalar tensor as a Python number, and any other value as it is."""
    if isinstance(value, OnDisk) and not value.ndim:
        return value.read().item()
    is_number = isinstance(value, np.number | np.bool_) or getattr(value, "ndim", None) == 0
    return value.item() if is_number else value
