"""The layers that PEFT's LoRA has adapted in a PyTorch frame, and their weights once merged."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trajstore._base import dtypes, nesting, text
from trajstore._base.types import TensorSpec
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError

Tensor = tuple[TensorSpec, np.ndarray]
_CONFIG = "adapter_config.json"
# A model's names have the adapter's after the factor, and an adapter's own file has none.
_FIRST_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(?:\.(?!weight$)([^.]+))?(\.weight)?")
_WRAPPER = re.compile(r"(^|/)base_model\.model\.")
_TRAINED_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_PLAIN_PATTERN = re.compile(r"\^?(\w|\\?\.)+\$?")
# These say how the factors begin, or are accounted for. Other such settings change the formula.
_KNOWN = {"use_dora", "use_rslora", "eva_config", "corda_config", "loftq_config", "lora_ga_config"}
_VARIANT = re.compile(r"^use_|_config$|^alora_|^target_parameters$")


@dataclass(frozen=True)
class AdaptedLayer:
    name: str
    adapter: str | None
    is_embedding: bool
    config: Mapping[str, Any]

    def factor(self, letter: str, part: str = "weight") -> str:
        """Return the name of the tensor A or B."""
        kind, end = ("embedding_", "") if self.is_embedding else ("", f".{part}")
        return f"{self.name}.lora_{kind}{letter}{self._of_adapter}{end}"

    @property
    def magnitude(self) -> str:
        """The name of DoRA's lengths."""
        end = f"{self._of_adapter}.weight" if self.adapter else ""
        return f"{self.name}.lora_magnitude_vector{end}"

    @property
    def _of_adapter(self) -> str:
        return f".{self.adapter}" if self.adapter else ""

    def scale(self, rank: int) -> float:
        alpha, path = self.config["lora_alpha"], plain_name(self.name).rpartition("/")[2]
        for pattern, own in (self.config.get("alpha_pattern") or {}).items():
            # An archive's own regular expression could run for ever.
            if not _PLAIN_PATTERN.fullmatch(pattern):
                raise ValueError(f"its alpha_pattern {pattern!r:.60} is more than a layer's name")
            end = pattern.strip("^$").replace("\\", "")
            if path == end or (pattern[0] != "^" and path.endswith(f".{end}")):
                alpha = own
                break
        return float(alpha) / (math.sqrt(rank) if self.config.get("use_rslora") else rank)


def plain_name(name: str) -> str:
    """Return a tensor's name in the model without PEFT's wrappers."""
    return _TRAINED_COPY.sub("", _WRAPPER.sub(r"\1", name)).replace(".base_layer.", ".")


def adapted_layers(frame: StoredFrame) -> Iterator[AdaptedLayer]:
    """Yield the layers with a kind of LoRA that is known, once for each adapter."""
    specs = [spec for spec in frame.specs() if _FIRST_FACTOR.fullmatch(spec.name)]
    configs = _configs(frame) if specs else {}
    for spec in specs:
        match = _FIRST_FACTOR.fullmatch(spec.name)
        assert match
        name, embedding, adapter, _ = match.groups()
        owner = max((key for key in configs if spec.key.startswith(key)), key=len, default="")
        own = configs.get(owner, {})
        config = own.get(f"{adapter}/{_CONFIG}") or own.get(_CONFIG) or {}
        is_variant = any(config[k] and _VARIANT.search(k) for k in config.keys() - _KNOWN)
        layer = AdaptedLayer(name, adapter, bool(embedding), config)
        if config.get("peft_type") == "LORA" and not is_variant and layer.factor("B") in frame:
            yield layer


def _configs(frame: StoredFrame) -> dict[str, dict[str, Any]]:
    """Collect the adapters' configs by their path, for each start of a model's keys."""
    files = {
        f"{key}/" if key else "": dict(node["files"])
        for key, node in nesting.nodes(frame.schema.tree)
        if isinstance(node, dict) and isinstance(node.get("files"), dict)
    }
    for slot, spec in enumerate(frame.schema.tensors):  # as an imported folder has them
        if (path := nesting.file_of(spec.key)) and path.endswith(_CONFIG):
            (data,) = frame.reader.read([slot])
            files.setdefault("", {})[path] = data.item() if data.dtype.hasobject else data.tobytes()
    return {
        start: {path: _parsed(data) for path, data in own.items() if path.endswith(_CONFIG)}
        for start, own in files.items()
    }


def _parsed(data: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {}


def merged(frame: StoredFrame, tensors: list[Tensor]) -> list[Tensor]:
    """Return a frame's tensors as `merge_and_unload` would leave them, without rounding."""
    by_name, done = {spec.name: (spec, array) for spec, array in tensors}, set[str]()
    layers = list(adapted_layers(frame))
    for layer in layers:
        try:
            if layer.name in done:
                adapters = text.listing(sorted({str(one.adapter) for one in layers}))
                raise ValueError(f"which of the adapters {adapters} is active was not stored")
            done.add(layer.name)
            with np.errstate(all="ignore"):
                _merge(layer, by_name)
        except (ValueError, TypeError, LookupError, ZeroDivisionError, AttributeError) as error:
            raise ModelError(
                f"{frame.title}: cannot tell the effective weights of {layer.name!r}: {error}. "
                "Leave out `effective` to compare what is stored."
            ) from None
    if not layers:
        return tensors
    order = {spec.name: at for at, (spec, _) in enumerate(tensors)}
    kept = sorted(
        (name for name in by_name if ".original_module." not in name), key=order.__getitem__
    )
    return [
        (replace(spec, name=plain_name(spec.name), key=plain_name(spec.key)), array)
        for spec, array in map(by_name.__getitem__, kept)
    ]


def _merge(layer: AdaptedLayer, tensors: dict[str, Tensor]) -> None:
    """Put a layer's effective weight in the place of its base's, and take its factors out."""
    base, first = f"{layer.name}.base_layer.weight", layer.factor("A")
    a_spec, a = tensors.pop(first)
    wide: Any = np.float64 if a.dtype == np.float64 else np.float32
    b, scale = tensors.pop(layer.factor("B"))[1], wide(layer.scale(len(a)))
    update = scale * (b.reshape(len(b), -1).astype(wide) @ a.reshape(len(a), -1).astype(wide))
    # An embedding, and GPT-2's Conv1D, have a row for each input.
    is_transposed = layer.is_embedding or bool(layer.config.get("fan_in_fan_out"))
    if base not in tensors:
        if layer.magnitude in tensors:
            raise ValueError("DoRA needs the base's weight, which the frame lacks")
        name = f"{layer.name}.update"
        key = a_spec.key.rpartition(".lora_")[0] + ".update"
        shaped = update.T if is_transposed else update.reshape(len(b), *a.shape[1:])
        tensors[first] = _as_tensor(replace(a_spec, name=name, key=key), shaped)
        return
    spec, weight = tensors[base]
    if not dtypes.is_float(spec.dtype) or weight.size != update.size:
        raise ValueError("its base is quantized, or is a grouped convolution")
    if weight.ndim == 2 and weight.shape[0] != weight.shape[1]:
        is_transposed = weight.shape != update.shape
    rows = (weight.T if is_transposed else weight).reshape(update.shape).astype(wide) + update
    if layer.magnitude in tensors:
        lengths = tensors.pop(layer.magnitude)[1].astype(wide).reshape(-1, 1)
        rows *= lengths / np.linalg.norm(rows, axis=1, keepdims=True)
    tensors[base] = _as_tensor(spec, (rows.T if is_transposed else rows).reshape(weight.shape))
    bias, added = f"{layer.name}.base_layer.bias", layer.factor("B", "bias")
    if bias in tensors and added in tensors:
        total = tensors[bias][1].astype(wide) + scale * tensors.pop(added)[1].astype(wide)
        tensors[bias] = _as_tensor(tensors[bias][0], total)


def _as_tensor(spec: TensorSpec, array: np.ndarray) -> Tensor:
    return replace(spec, dtype=array.dtype.name, shape=array.shape), np.ascontiguousarray(array)
