"""One frame as a file that needs no trajstore."""

import os
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trajstore._adapters import parts
from trajstore._adapters.keras import imported, serving, shared_files
from trajstore._adapters.keras.structure import Structure, outline, repeated_calls
from trajstore._adapters.replay import LoadOptions, Player
from trajstore._adapters.restore import Restorer
from trajstore._base import text
from trajstore._base.types import KERAS_STORE, STATE
from trajstore._export import earlier, files, hugging_face, models, pytorch
from trajstore._history import checks
from trajstore._history.frame import Frame, unwrap
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._tools import outputs
from trajstore.errors import ModelError, TrajstoreError, UsageError, UsageTypeError

_SUFFIXES = (".weights.h5", ".keras", ".h5", ".npz", ".safetensors", ".pt", ".pth", ".ckpt")
_SAVED_MODEL, _TRANSFORMERS = "SavedModel", "transformers"
_FOR_TORCH_SAVE = {
    "torch": pytorch.plain,
    **dict.fromkeys((".pt", ".pth"), pytorch.everything),
    **dict.fromkeys(("lightning", ".ckpt"), pytorch.for_lightning),
}
_FOLDERS = {_TRANSFORMERS: earlier.of_transformers, _SAVED_MODEL: earlier.of_saved_model}
_FORMATS = (_TRANSFORMERS, "lightning", "torch")


def export(
    frame: Frame,
    out: str | os.PathLike[str],
    *,
    force: bool = False,
    input_signature: Any = None,
    extra_classes: Any = None,
    safe_mode: bool = True,
    part: str | None = None,
    format: str | None = None,
) -> None:
    """Write a frame as .keras, .weights.h5, .h5, .npz, .safetensors, .pt or .ckpt, by its name.

    A name without a suffix, or ending in "/", gives a SavedModel. `input_signature` is its list of
    `tf.TensorSpec`s, where the model's own is not wanted. The other options are `load`'s.

    With a `format`, the frame's model is written as that library would: "transformers" gives a
    folder for `from_pretrained`, "lightning" a checkpoint, and "torch" a state_dict or the file
    that was imported. The first two have the training state, if the frame has its trainer's.

    `force` replaces an existing output. In a folder, only the model's own files are replaced.
    """
    if not isinstance(frame, Frame):
        raise UsageTypeError(f"expected a Frame, such as run.at('17'), found {frame!r:.80}.")
    out, stored = checks.file_name(out), unwrap(frame)
    kind = _kind(out, format)
    with _staged(stored, kind, out, force) as staged:
        if kind == _TRANSFORMERS:
            os.mkdir(staged)
            hugging_face.write(stored, staged, part)
        elif kind in _FOR_TORCH_SAVE:
            files.write_torch(_FOR_TORCH_SAVE[kind](stored, part), staged)
        elif kind == ".npz":
            files.write_npz(_arrays(stored, part), staged)
        elif kind == ".safetensors":
            files.write_safetensors(_arrays(stored, part), staged)
        elif kind == ".weights.h5" and stored.schema.tree == KERAS_STORE and part is None:
            imported.write_store(stored, staged)
        else:
            whole = kind in (".keras", ".h5")
            options = LoadOptions(extra_classes, safe_mode, whole, part)
            model = Player(options).show(stored)
            if whole and part is None:
                _add_imported_optimizer(stored, model)
            _write_model(stored, model, kind, staged, input_signature)
            if whole:
                _mend_sharing(stored, model, options, kind, staged)


def _staged(frame: StoredFrame, kind: str, out: str, force: bool) -> AbstractContextManager[str]:
    if isinstance(frame.origin, History):
        outputs.refuse_same(frame.origin.path, out)
    sources = frame.origin.paths
    if kind not in _FOLDERS:
        return outputs.staged_file(out, force, sources)
    return outputs.staged_folder(out, force, sources, partial(_FOLDERS[kind], out))


def _kind(out: str, format: str | None) -> str:
    suffix = next((one for one in _SUFFIXES if out.endswith(one)), None)
    if format is None:
        if suffix is None and os.path.splitext(out)[1]:
            raise UsageError(
                f"{out}: expected a name that ends in {text.listing(_SUFFIXES, most=10)}, or in "
                "'/' for a SavedModel; or a format."
            )
        return suffix or _SAVED_MODEL
    if format not in _FORMATS:
        raise UsageError(f"{out}: `format` is one of {text.listing(_FORMATS)}, found {format!r}.")
    if format == _TRANSFORMERS and suffix:
        raise UsageError(f"{out}: the format {format!r} is a folder. Leave out {suffix!r}.")
    if format != _TRANSFORMERS and (out.endswith("/") or (suffix or ".pt") not in _FOR_TORCH_SAVE):
        raise UsageError(f"{out}: the format {format!r} is a file of PyTorch's, such as model.pt.")
    return format


def _add_imported_optimizer(frame: StoredFrame, model: Any) -> None:
    """Its file had it, so it goes back there."""
    whole = models.with_any_state(frame) if frame.info.fields.source else None
    keys = (one.key for one in whole.of_role(STATE).specs()) if whole is not None else ()
    if whole is not None and any(not key.startswith("metrics/") for key in keys):
        try:
            Restorer(model, state=True).restore(whole)
        except ModelError as error:
            text.warn(f"exporting it without its optimizer's state. {error}")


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
