"""A model's config or hyperparameters, as JSON for an archive's metadata."""

import dataclasses
import enum
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

from trajstore._base import limits


def of_model(model: Any) -> dict[str, Any]:
    """Collect the config of a Hugging Face or PEFT model, and a Lightning module's `hparams`."""
    found = {}
    if callable(getattr(getattr(model, "config", None), "to_dict", None)):
        found["config"] = model.config.to_dict()
    if isinstance(adapters := getattr(model, "peft_config", None), Mapping):
        found["peft_config"] = {name: one.to_dict() for name, one in adapters.items()}
    if own := getattr(model, "hparams", None):
        found["hyper_parameters"] = own
    return dict(plain(found))


def plain(value: Any, room: int = limits.NESTING // 2) -> Any:
    """Make JSON for people to read. An object of an unknown kind becomes its text."""
    if isinstance(value, enum.Enum):
        value = value.value
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if not isinstance(value, type) and (
        dataclasses.is_dataclass(value) or type(value).__name__.endswith("Namespace")
    ):
        value = getattr(value, "__dict__", value)
    if room and isinstance(value, Mapping):
        return {str(key): plain(item, room - 1) for key, item in value.items()}
    if room and isinstance(value, Sequence | Set) and not isinstance(value, bytes):
        items = [plain(item, room - 1) for item in value]
        return sorted(items, key=str) if isinstance(value, Set) else items
    return re.sub(" at 0x[0-9a-fA-F]+", "", str(value))[:1000]
