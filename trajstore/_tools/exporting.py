"""One frame as a file that needs no trajstore."""

import os
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._adapters import parts
from trajstore._adapters.keras import imported, serving, shared_files
from trajstore._adapters.keras.structure import Structure, outline, repeated_calls
from trajstore._adapters.replay import LoadOptions, Player
from trajstore._base import optional, text
from trajstore._base.paths import stays_inside
from trajstore._base.types import KERAS_STORE
from trajstore._history import checks
from trajstore._history.frame import Frame, unwrap
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._tools import outputs
from trajstore.errors import ModelError, TrajstoreError, UsageError, UsageTypeError

_SUFFIXES = (".weights.h5", ".keras", ".h5", ".npz", ".safetensors")
_SAVED_MODEL = "SavedModel"


def export(
    frame: Frame,
    out: str | os.PathLike[str],
    *,
    force: bool = False,
    input_signature: Any = None,
    extra_classes: Any = None,
    safe_mode: bool = True,
    part: str | None = None,
) -> None:
    """Write a frame as .keras, .weights.h5, .h5, .npz or .safetensors, as the name says.

    A name without a suffix, or ending in "/", gives a SavedModel. `input_signature` is its list of
    `tf.TensorSpec`s, where the model's own is not wanted. The other options are `load`'s.
    """
    if not isinstance(frame, Frame):
        raise UsageTypeError(f"expected a Frame, such as run.at('17'), found {frame!r:.80}.")
    out, stored = checks.file_name(out), unwrap(frame)
    kind = next((suffix for suffix in _SUFFIXES if out.endswith(suffix)), _SAVED_MODEL)
    if kind == _SAVED_MODEL and os.path.splitext(out)[1]:
        raise UsageError(
            f"{out}: expected a name that ends in {text.listing(_SUFFIXES)}, or in '/' for a "
            "SavedModel."
        )
    if isinstance(stored.origin, History):
        outputs.refuse_same(stored.origin.path, out)
    with outputs.staged(out, force, ("saved_model.pb",)) as staged:
        if kind == ".npz":
            _write_npz(_arrays(stored, part), staged, out)
        elif kind == ".safetensors":
            _write_safetensors(_arrays(stored, part), staged, out)
        elif kind == ".weights.h5" and stored.schema.tree == KERAS_STORE and part is None:
            imported.write_store(stored, staged)
        else:
            whole = kind in (".keras", ".h5")
            options = LoadOptions(extra_classes, safe_mode, whole, part)
            model = Player(options).show(stored)
            _write_model(stored, model, kind, staged, input_signature)
            if whole:
                _mend_sharing(stored, model, options, kind, staged)


def _mend_sharing(
    frame: StoredFrame, model: Any, options: LoadOptions, kind: str, path: str
) -> None:
    """Keras writes files of some shared layers that it cannot load, or loads as another model."""
    structure = Structure(model)
    if not structure.tied or shared_files.keep_sharing(model, path):
        return
    copies = Player(replace(options, share=False)).show(frame)
    os.remove(path)
    _write_model(frame, copies, kind, path, None)
    if apart := structure.tied.keys() - Structure(copies).tied.keys():
        firsts = {structure.tied[key] for key in apart}
        names = [one.name for one in structure.bindings if one.key in firsts]
        text.warn(
            f"{frame.title}: this Keras cannot keep {text.listing(names)} shared in a {kind} file, "
            "so each place has a copy. The outputs are the same, but the copies would train "
            "apart. To train on, use `load`, or export .weights.h5."
        )


def _write_model(frame: StoredFrame, model: Any, kind: str, path: str, signature: Any) -> None:
    if not model.built and not model.weights:
        raise ModelError(f"{frame.title}: the model is not built, so it cannot be exported.")
    repeating = [layer.name for _, layer in outline(model) if repeated_calls(layer)]
    if repeating and kind in (".keras", ".h5"):
        raise ModelError(
            f"{frame.title}: the Sequential {repeating[0]!r} calls a layer twice, and Keras would "
            f"load a {kind} file of it with one call. Export .weights.h5 or a SavedModel."
        )
    try:
        if kind == _SAVED_MODEL:
            serving.write_saved_model(frame.title, model, path, signature)
        elif kind == ".weights.h5":
            model.save_weights(path)
        else:
            serving.save_whole(model, path)
    except (TrajstoreError, OSError):
        raise
    except Exception as error:
        raise ModelError(
            f"{frame.title}: Keras cannot write this model as {kind} ({text.first_line(error)})."
        ) from error


def _arrays(frame: StoredFrame, part: str | None) -> dict[str, np.ndarray]:
    names = {name: name for name in frame} if part is None else parts.weight_names(frame, part)
    if part is not None and not names:
        raise UsageError(f"{frame.title} has no part {part!r}. It has: {text.listing(frame)}.")
    return dict(zip(names, frame.read(list(names.values())), strict=True))


def _write_npz(arrays: dict[str, np.ndarray], path: str, out: str) -> None:
    """Not through `savez`, whose own arguments clash with names such as "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            portable = array.dtype.type.__module__ == "numpy" and array.dtype != object
            if not portable or not stays_inside(f"{name}.npy"):
                raise UsageError(
                    f"{out}: .npz cannot hold {name!r} ({array.dtype}). Use .safetensors."
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _write_safetensors(arrays: dict[str, np.ndarray], path: str, out: str) -> None:
    library = optional.load("safetensors.numpy", f"{out}: writing it")
    try:
        library.save_file(arrays, path)
    except Exception as error:
        kinds = text.listing(sorted({str(array.dtype) for array in arrays.values()}))
        raise UsageError(
            f"{out}: safetensors cannot write the frame, which has {kinds} "
            f"({text.first_line(error)})."
        ) from None
