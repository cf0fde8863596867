"""The weights that a model computes with: LoRA merged, and quantized kernels as floats."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._analysis import peft_layers
from trajstore._analysis.dequantizing import dequantize
from trajstore._base import on_disk, text
from trajstore._base.cached import cached
from trajstore._base.keys import join
from trajstore._base.on_disk import Values
from trajstore._base.types import KERAS_STORE, Description, ModelPart, Schema, Snapshot, TensorSpec
from trajstore._formats import keras_configs
from trajstore._frameworks.keras import adaptations
from trajstore._history import keras_names, memory
from trajstore._history.keras_names import FACTORS, KERNELS
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError

_Tensor = tuple[TensorSpec, Values]
_QUANTIZED = re.compile(r"([a-z]+\d*)(/[^_]*)?_from_.*")  # a policy, as "int4/128_from_float32"
_LOOKS_ADAPTED = re.compile(r"(?<![a-z])lora(?![a-z])|quantized_|qweight", re.IGNORECASE)


def effective_weights(frame: StoredFrame) -> StoredFrame:
    """Return the frame that a model without LoRA or quantization needs for the same outputs."""
    specs, models = frame.specs(), frame.reader.models()
    arrays, found = _weights(frame), list[_Tensor]()
    records = {part.key: _Records(part.description) for part in models if part.description}
    for slots in adaptations.layers(specs):
        layer = {name: (specs[slot], arrays[slot]) for name, slot in slots.items()}
        first = next(iter(layer.values()))[0]
        key = next((key for key in records if not key or first.key.startswith(f"{key}/")), None)
        facts = {}
        if key is not None:
            own = first.key.removeprefix(f"{key}/" if key else "").rpartition("/")[0]
            facts = records[key].of(own, first.name.rpartition("/")[0], layer)
        try:
            with np.errstate(all="ignore"):
                found += _plain(layer, facts) if key is not None else layer.values()
        except (ValueError, TypeError, LookupError, ZeroDivisionError) as error:
            raise ModelError(
                f"{frame.title}: cannot tell the effective weights of "
                f"{first.name.rpartition('/')[0] or first.name!r}: {error}. Leave out `effective` "
                "to compare what is stored."
            ) from None
    order = {spec.name: i for i, spec in enumerate(specs)}
    found.sort(key=lambda one: order[one[0].name])
    found = _kernels_first(found, {spec.name: spec.key for spec in specs})
    found, tree = peft_layers.merged(frame, found)
    _warn_of_unknown(frame, [spec for spec, _ in found])
    schema = Schema(tuple(replace(spec, alias_of=None) for spec, _ in found), tree)
    stored = set(map(id, arrays))
    computed = {spec.key for spec, values in found if id(values) not in stored}
    models = tuple(_unfrozen(part, computed) for part in models)
    snapshot = Snapshot(schema, (), models).with_values(values for _, values in found)
    held = memory.frame_of(frame.origin.title, frame.info, snapshot)
    return replace(held, archive_id=frame.archive_id, index=frame.index)


def _weights(frame: StoredFrame) -> list[Values]:
    return list(map(frame.unread, frame) if frame.is_large else frame.read())


def _unfrozen(part: ModelPart, keys: Collection[str]) -> ModelPart:
    """Take the kernels that LoRA moves off a Keras model's list of frozen variables."""
    own = [one for one in part.frozen.get("variables", ()) if join(part.key, one) not in keys]
    return (
        replace(part, frozen={**part.frozen, "variables": own})
        if "variables" in part.frozen
        else part
    )


def _warn_of_unknown(frame: StoredFrame, specs: list[TensorSpec]) -> None:
    odd = [
        spec.name
        for spec in specs
        if _LOOKS_ADAPTED.search(spec.name) or (spec.dtype.endswith("int8") and spec.shape[1:])
    ]
    if frame.schema.tree == KERAS_STORE:  # which numbers a quantized layer's weights
        for part in frame.reader.models():
            config = json.loads((part.description and part.description.config) or "null")
            layers = (
                node for node in keras_configs.nodes(config) if _facts(node)["mode"] == "float8"
            )
            odd += [str(keras_configs.arguments(node).get("name")) for node in layers]
    if odd:
        text.warn(
            f"{frame.title}: {text.listing(odd)} look quantized or like LoRA's factors, in a "
            "scheme that is not known. They are compared as they are stored."
        )


def _kernels_first(found: list[_Tensor], stored_keys: Mapping[str, str]) -> list[_Tensor]:
    """Put each kernel back before its bias, where it stood before it was quantized.

    Frames of different runs are paired by that order.
    """
    result = list(found)
    for layer in adaptations.layers([spec for spec, _ in found]):
        slots = sorted(layer.values())
        if any(found[slot][0].key != stored_keys[found[slot][0].name] for slot in slots):
            for slot, one in zip(slots, sorted(slots, key=lambda i: found[i][0].key), strict=True):
                result[slot] = found[one]
    return result


def _plain(layer: dict[str, _Tensor], facts: Mapping[str, Any]) -> list[_Tensor]:
    if not (
        facts.get("mode")
        or facts.get("of")
        or layer.keys() & {*keras_names.ADDED, "kernel_amax_history"}
    ):
        return list(layer.values())
    tensors = {name: on_disk.whole(array) for name, (_, array) in layer.items()}
    mode, plain, used = facts.get("mode"), dict[str, np.ndarray](), set[str]()
    if mode and not tensors.keys() & set(KERNELS):
        if tensors.keys() & {"quantized_kernel", *keras_names.SCALES}:
            raise ValueError(f"it is quantized as {mode!r}, and the frame has no kernel for it")
    elif mode:
        shape = tuple(facts["kernel_shape"]) if facts.get("kernel_shape") else None
        for name in tensors.keys() & set(KERNELS):
            plain[name] = dequantize(mode, name, tensors, shape, facts.get("equation", ""))
        used |= keras_names.SCALES
    elif "kernel_amax_history" in tensors:
        raise ValueError("how it is quantized was not stored")
    for name, factors in FACTORS.items():
        if not (tensors.keys() & set(factors) or (name in tensors and facts.get("of") == name)):
            continue
        if lacking := [one for one in (name, *factors) if one not in tensors]:
            raise ValueError(f"the frame lacks its {text.listing(lacking)}")
        kernel = plain.get(name, tensors[name])
        if kernel.dtype.kind in "iu":
            raise ValueError("how it is quantized was not stored")
        wide: Any = np.float64 if kernel.dtype == np.float64 else np.float32
        update = np.matmul(*(tensors[one].astype(wide) for one in factors))
        if "scale" not in facts and update.any():
            raise ValueError("its lora_alpha was not stored")
        plain[name] = kernel.astype(wide) + wide(facts.get("scale", 1)) * update.reshape(
            kernel.shape
        )
        used.update(factors)
    if not plain:
        return list(layer.values())
    result, count = list[_Tensor](), 0
    for name in sorted(
        layer.keys() - used, key=lambda name: (name not in plain, layer[name][0].key)
    ):
        spec, array = layer[name][0], np.ascontiguousarray(plain.get(name, tensors[name]))
        if re.search(r"(^|/)w\d+$", spec.key):
            spec, count = replace(spec, key=re.sub(r"\d+$", str(count), spec.key)), count + 1
        if name in plain:
            spec = replace(spec, dtype=array.dtype.name, shape=array.shape)
        result.append((spec, array.reshape(spec.shape)))
    return result


class _Records:
    """What a description says of each layer's LoRA and quantization."""

    def __init__(self, description: Description) -> None:
        self._description = description
        self._layers = description.details.get("layers", ())
        self._by_key = {one["key"]: one for one in self._layers if "key" in one}

    def of(self, key: str, name: str, layer: Mapping[str, _Tensor]) -> dict[str, Any]:
        if (described := self._by_key.get(key)) is None:
            return self._from_config(name, layer) if layer.keys() & keras_names.ADDED else {}
        facts = {**described, "mode": _mode(described["policy"])}
        if (lora := described.get("lora")) and lora["rank"]:
            facts["scale"] = lora["alpha"] / lora["rank"]
            facts["of"] = "embeddings" if "embeddings" in layer else "kernel"
        return facts

    def _from_config(self, name: str, layer: Mapping[str, _Tensor]) -> dict[str, Any]:
        """Look up a layer by name, for a description whose layers have no keys.

        All layers of that name must agree.
        """
        found = [_facts(node) for node in self._nodes.get(name.rpartition("/")[2], ())]
        if found and all(one == found[0] for one in found):
            return found[0]
        modes = {_mode(one["policy"]) for one in self._layers} - {None}
        quantized = len(modes) == 1 and layer.keys() & keras_names.SCALES
        return {"mode": modes.pop()} if quantized else {}

    @cached
    def _nodes(self) -> dict[str, list[dict[str, Any]]]:
        found = defaultdict(list)
        for node in keras_configs.nodes(json.loads(self._description.config or "null")):
            found[str(keras_configs.arguments(node).get("name"))].append(node)
        return dict(found)


def _mode(policy: str) -> str | None:
    return match[1] if (match := _QUANTIZED.fullmatch(policy)) else None


def _facts(node: dict[str, Any]) -> dict[str, Any]:
    arguments = keras_configs.arguments(node)
    policy = arguments.get("dtype")
    mode = (
        keras_configs.arguments(policy).get("mode")
        if isinstance(policy, dict)
        else _mode(str(policy))
    )
    facts = {"mode": mode and str(mode).partition("/")[0]}
    facts["equation"] = str(arguments.get("equation", ""))
    rank, alpha = arguments.get("lora_rank"), arguments.get("lora_alpha")
    if isinstance(rank, int) and rank and isinstance(alpha, int | float | None):
        facts["scale"] = (rank if alpha is None else alpha) / rank
    build = node.get("build_config")
    inputs = build.get("input_shape") if isinstance(build, dict) else None
    if "output_dim" in arguments:
        facts["kernel_shape"] = [arguments.get("input_dim"), arguments["output_dim"]]
    elif "units" in arguments and isinstance(inputs, list) and inputs:
        facts["kernel_shape"] = [inputs[-1], arguments["units"]]
    return facts
