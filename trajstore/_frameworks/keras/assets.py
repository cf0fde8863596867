"""State that layers keep outside their weights: vocabularies, bins, files, derived constants."""

import io
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._base.keys import escape
from trajstore._base.types import ASSET
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.registry import bind, to_array
from trajstore.errors import ModelError

_Read = Callable[[Any], np.ndarray | None]
_Write = Callable[[Any, np.ndarray], None]

# A lookup table never changes; a new vocabulary is a new table.
_vocabularies: "weakref.WeakKeyDictionary[Any, np.ndarray | None]" = weakref.WeakKeyDictionary()


class DerivedState:
    """Binds the state that a model's layers keep outside their weights.

    A traced `predict` holds that state as constants, so a change must drop the trace.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._normalizers: list[Any] = []
        self._changed = False

    def bindings(self, layer: Any) -> list[Binding]:
        if which_keras.inherits(layer, "Normalization"):
            self._normalizers.append(layer)
        found = [self._bind(layer, *kind) for kind in _kinds(layer)]
        if which_keras.inherits(layer, "TorchModuleWrapper"):
            buffers = layer.module.named_buffers()
            found += [bind(tensor, escape(name), name, ASSET) for name, tensor in buffers]
        if hasattr(layer, "_trainable_variables") and not which_keras.is_keras_own(type(layer)):
            # Keras 3 does not count a plain tf.Variable among the weights.
            for name, value in sorted(vars(layer).items()):
                if isinstance(value, getattr(sys.modules.get("tensorflow"), "Variable", ())):
                    found.append(bind(value, escape(name), name, ASSET))
        return found

    def _bind(self, layer: Any, name: str, read: _Read, write: _Write) -> Binding:
        def write_if_changed(array: np.ndarray) -> None:
            if not _same(read(layer), array):
                write(layer, array)
                self._changed = True

        return Binding(name, name, lambda: read(layer), write_if_changed, ASSET, (id(layer), name))

    def finalize(self) -> None:
        for layer in self._normalizers:
            if layer.built:
                before = [to_array(layer.mean), to_array(layer.variance)]
                layer.finalize_state()
                after = [to_array(layer.mean), to_array(layer.variance)]
                self._changed |= not all(map(_same, before, after))
        if self._changed:
            self._changed = False
            for name in ("train_function", "test_function", "predict_function"):
                if getattr(self._model, name, None) is not None:
                    setattr(self._model, name, None)


def _same(a: np.ndarray | None, b: np.ndarray) -> bool:
    return a is not None and np.array_equal(a, b)


def _kinds(layer: Any) -> list[tuple[str, _Read, _Write]]:
    kinds: list[tuple[str, _Read, _Write]] = []
    if which_keras.inherits(layer, "IndexLookup"):
        kinds.append(("vocabulary", _read_vocabulary, _write_vocabulary))
        if layer.output_mode == "tf_idf":
            kinds.append(("idf", _read_idf, _write_idf))
    elif which_keras.inherits(layer, "Discretization"):
        kinds.append(("bins", _read_bins, _write_bins))
    if not which_keras.is_keras_own(type(layer)):
        if _overrides(layer, "save_assets"):
            kinds.append(("files", _read_files, _write_files))
        if _overrides(layer, "save_own_variables") and layer.built:
            kinds.append(("store", _read_store, _write_store))
    return kinds


def _overrides(layer: Any, method: str) -> bool:
    found = getattr(type(layer), method, None)
    return found is not None and not which_keras.is_keras_own(found)


def _read_vocabulary(layer: Any) -> np.ndarray | None:
    """Read a lookup layer's tokens straight from its table, or return None if it is empty.

    Keras's own asset file breaks on a token that holds a newline.
    """
    table = layer.lookup_table
    if table not in _vocabularies:
        tokens = None
        if table.size():
            keys, values = map(to_array, table.export())
            tokens, indices = (values, keys) if layer.invert else (keys, values)
            tokens = tokens[np.argsort(indices)]
        _vocabularies[table] = tokens
    return _vocabularies[table]


def _write_vocabulary(layer: Any, tokens: np.ndarray) -> None:
    weights = np.ones(len(tokens), "float32") if layer.output_mode == "tf_idf" else None
    layer.set_vocabulary(tokens.copy(), idf_weights=weights)


def _read_idf(layer: Any) -> np.ndarray | None:
    weights = getattr(layer, "idf_weights_const", None)
    return None if weights is None else to_array(weights)


def _write_idf(layer: Any, weights: np.ndarray) -> None:
    layer.idf_weights.assign(weights)
    layer.idf_weights_const = layer.idf_weights.value()


def _read_bins(layer: Any) -> np.ndarray | None:
    bins = layer.bin_boundaries
    return None if bins is None else np.array(list(bins), np.float64)


def _write_bins(layer: Any, bins: np.ndarray) -> None:
    layer.bin_boundaries = bins.tolist()


def pack_files(items: dict[str, bytes]) -> np.ndarray:
    rows = [(name.encode(), content) for name, content in sorted(items.items())]
    return np.array(rows, object).reshape(-1, 2)


def _read_files(layer: Any) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return pack_files(
            {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        )


def unpack_files(files: np.ndarray, folder: Path) -> None:
    for name, content in files:
        path = (folder / name.decode()).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise ModelError(f"the asset {name!r} would lie outside its folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _write_files(layer: Any, files: np.ndarray) -> None:
    with tempfile.TemporaryDirectory() as folder:
        unpack_files(files, Path(folder))
        layer.load_assets(folder)


def _read_store(layer: Any) -> np.ndarray:
    """Pack what `save_own_variables` stores. Weights are left empty, since the frame has them."""
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    weights = {id(weight) for weight in layer.weights}
    items = {}
    for name, value in store.items():
        buffer = io.BytesIO()
        if id(value) not in weights:
            array = np.array(value) if isinstance(value, str | bytes) else to_array(value)
            np.save(buffer, array, allow_pickle=False)
        items[str(name)] = buffer.getvalue()
    return pack_files(items)


def _write_store(layer: Any, items: np.ndarray) -> None:
    current: dict[str, Any] = {}
    layer.save_own_variables(current)
    store = {}
    for name, content in ((name.decode(), content) for name, content in items):
        store[name] = np.load(io.BytesIO(content)) if content else to_array(current[name])
    layer.load_own_variables(store)
