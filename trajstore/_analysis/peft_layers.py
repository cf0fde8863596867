"""The layers that PEFT's LoRA has adapted in a PyTorch frame, and their weights once merged."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trajstore._base import dtypes, nesting, on_disk, text
from trajstore._base.keys import escape, join
from trajstore._base.on_disk import OnDisk, Values
from trajstore._base.types import TensorSpec
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError

Tensor = tuple[TensorSpec, Values]
_NEARLY_ALL = 0.99
_CONFIG = "adapter_config.json"
# A model's names have the adapter's after the factor, and an adapter's own file has none.
_FIRST_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(?:\.(?!weight$)([^.]+))?(\.weight)?")
_WRAPPER = re.compile(r"(^|[/.])base_model\.model\.")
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
    for key, node in nesting.nodes(frame.schema.tree):
        inner = node.get("inner_files") if isinstance(node, dict) else None
        for path, own in inner.items() if isinstance(inner, dict) else ():
            files[join(key, escape(f"{path}."))] = dict(own)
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


def merged(
    frame: StoredFrame, tensors: list[Tensor], *, rounds: bool = False
) -> tuple[list[Tensor], Any]:
    """Return a frame's tensors and its tree as `merge_and_unload` would leave them.

    Only with `rounds` do the merged weights keep their types. They are computed when they are read.
    """
    by_name, done = {spec.name: (spec, array) for spec, array in tensors}, set[str]()
    layers = list(adapted_layers(frame))
    for layer in layers:
        try:
            if layer.name in done:
                adapters = text.listing(sorted({str(one.adapter) for one in layers}))
                raise ValueError(f"which of the adapters {adapters} is active was not stored")
            done.add(layer.name)
            _merge(layer, by_name, rounds)
        except (ValueError, TypeError, LookupError, ZeroDivisionError, AttributeError) as error:
            way = "`merge` to export" if rounds else "`effective` to compare"
            raise ModelError(
                f"{frame.title}: cannot tell the effective weights of {layer.name!r}: {error}. "
                f"Leave out {way} what is stored."
            ) from None
    if not layers:
        return tensors, frame.schema.tree
    order = {spec.name: at for at, (spec, _) in enumerate(tensors)}
    kept = sorted(
        (name for name in by_name if ".original_module." not in name), key=order.__getitem__
    )
    plain = [
        (replace(spec, name=plain_name(spec.name), key=plain_name(spec.key)), array)
        for spec, array in map(by_name.__getitem__, kept)
    ]
    moved = {f"{layer.name}.weight".rpartition("/")[2] for layer in layers}
    return plain, _plain_tree(frame.schema.tree, set(map(plain_name, moved)))


def _plain_tree(node: Any, moved: set[str]) -> Any:
    """Rewrite a tree for the model without PEFT, where the weights that LoRA moves are trained."""
    if isinstance(node, list):
        return [_plain_tree(one, moved) for one in node]
    if nesting.kind_of(node) in ("dict", "list", "tuple"):
        return {**node, (kind := nesting.kind_of(node)): _plain_tree(node[kind], moved)}
    if not isinstance(node, dict) or not node.keys() & {"adapters", "inner_files"}:
        return node
    dropped = ("adapters", "inner_files", "files", "metadata", "when_merged")
    found = {name: one for name, one in node.items() if name not in dropped}
    for field in ("frozen", "buffers"):
        names = (one for one in node.get(field, ()) if ".original_module." not in one)
        found[field] = [name for name in map(plain_name, names) if name not in moved]
    return found | dict(node.get("when_merged", {}))


def _merge(layer: AdaptedLayer, tensors: dict[str, Tensor], rounds: bool) -> None:
    """Put a layer's effective weight in the place of its base's, and take its factors out."""
    base, first = f"{layer.name}.base_layer.weight", layer.factor("A")
    (a_spec, a), (_, b) = tensors.pop(first), tensors.pop(layer.factor("B"))
    wide: Any = np.float64 if a.dtype == np.float64 else np.float32
    scale, rank = wide(layer.scale(a.shape[0])), a.shape[0]
    shape = b.shape[0], a.size // rank
    if b.size != shape[0] * rank:
        raise ValueError("its factors do not fit each other")

    def update() -> np.ndarray:
        left, right = (on_disk.whole(one).astype(wide) for one in (b, a))
        product: np.ndarray = scale * (left.reshape(-1, rank) @ right.reshape(rank, -1))
        return product.astype(a.dtype).astype(wide) if rounds else product

    # An embedding, and GPT-2's Conv1D, have a row for each input.
    is_transposed = layer.is_embedding or bool(layer.config.get("fan_in_fan_out"))
    if base not in tensors:
        if layer.magnitude in tensors or rounds:
            what = "merging" if rounds else "DoRA"
            raise ValueError(f"{what} needs the base's weight, which the frame lacks")
        name, key = f"{layer.name}.update", a_spec.key.rpartition(".lora_")[0] + ".update"
        own = shape[::-1] if is_transposed else (shape[0], *a.shape[1:])
        spec = replace(a_spec, name=name, key=key, shape=own)
        tensors[first] = _computed(spec, wide, lambda: update().T if is_transposed else update())
        return
    spec, weight = tensors[base]
    if not dtypes.is_float(spec.dtype) or weight.size != math.prod(shape):
        raise ValueError("its base is quantized, or is a grouped convolution")
    if weight.ndim == 2 and weight.shape[0] != weight.shape[1]:
        is_transposed = weight.shape != shape
    lengths = tensors.pop(layer.magnitude)[1] if layer.magnitude in tensors else None

    def effective() -> np.ndarray:
        rows, stored = update(), on_disk.whole(weight)
        rows += (stored.T if is_transposed else stored).reshape(shape).astype(wide, copy=False)
        if lengths is not None:
            own = on_disk.whole(lengths).astype(wide).reshape(-1, 1)
            rows *= own / np.linalg.norm(rows, axis=1, keepdims=True)
        return rows.T if is_transposed else rows

    tensors[base] = _computed(spec, weight.dtype if rounds else wide, effective)
    bias, added = f"{layer.name}.base_layer.bias", layer.factor("B", "bias")
    if bias in tensors and added in tensors:
        (bias_spec, old), more = tensors[bias], tensors.pop(added)[1]
        total = on_disk.whole(old).astype(wide) + scale * on_disk.whole(more).astype(wide)
        tensors[bias] = _computed(bias_spec, old.dtype if rounds else wide, lambda: total)


def _computed(spec: TensorSpec, dtype: Any, compute: Callable[[], np.ndarray]) -> Tensor:
    def read() -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(compute(), dtype).reshape(spec.shape)

    return replace(spec, dtype=np.dtype(dtype).name), OnDisk(np.dtype(dtype), spec.shape, read)


def update_ranks(a: StoredFrame, b: StoredFrame) -> dict[str, int]:
    """Return how many directions carry nearly all of the change in each adapted layer's update.

    The keys are the layers' plain names. An adapter's rank is only the most that it could use.
    """
    factors: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for sign, frame in ((-1, a), (1, b)):
        for layer in adapted_layers(frame):
            right, left = (frame[layer.factor(one)].astype(np.float64) for one in "AB")
            scaled = sign * layer.scale(len(right)) * left.reshape(len(left), -1)
            pair = scaled, right.reshape(len(right), -1).T
            factors.setdefault(plain_name(layer.name), []).append(pair)
    ranks = {}
    for name, pairs in factors.items():
        with contextlib.suppress(ValueError):  # it was reshaped, or is not finite
            sides = map(np.hstack, zip(*pairs, strict=True))
            left, right = (np.asarray(np.linalg.qr(side, mode="r")) for side in sides)
            squares = np.linalg.svd(left @ right.T, compute_uv=False) ** 2
            noise = (1e-12 * np.linalg.norm(left) * np.linalg.norm(right)) ** 2
            count = np.searchsorted(squares.cumsum(), _NEARLY_ALL * squares.sum()) + 1
            ranks[name] = int(count) if squares.sum() > noise else 0
    return ranks
