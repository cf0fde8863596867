"""Exporting one frame as a file that needs no trajstore."""

import os
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from trajstore._base import text
from trajstore._base.on_disk import Values
from trajstore._base.types import KERAS_STORE
from trajstore._checkpoints import earlier_exports, merging
from trajstore._checkpoints.formats import (
    accelerate,
    arrays,
    hugging_face,
    keras_models,
    lightning,
    pytorch,
    torch_files,
)
from trajstore._frameworks import parts
from trajstore._frameworks.keras import imported
from trajstore._frameworks.replay import LoadOptions, Player
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location
from trajstore._tools import outputs
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory.frame import Frame, unwrap

_SUFFIXES = (".weights.h5", ".keras", ".h5", ".npz", ".safetensors", ".pt", ".pth", ".ckpt")
_SAVED_MODEL, _TRANSFORMERS, _ACCELERATE = keras_models.SAVED_MODEL, "transformers", "accelerate"
_FOR_TORCH_SAVE = {
    "torch": pytorch.plain,
    **dict.fromkeys((".pt", ".pth"), pytorch.everything),
    **dict.fromkeys(("lightning", ".ckpt"), lightning.for_lightning),
}
_FOLDERS = {
    _TRANSFORMERS: earlier_exports.of_transformers,
    _ACCELERATE: earlier_exports.of_accelerate,
    _SAVED_MODEL: earlier_exports.of_saved_model,
}
_FORMATS = (_TRANSFORMERS, "lightning", "torch", _ACCELERATE)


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
    merge: bool = False,
) -> None:
    """Write one frame as a file or folder that can be loaded without trajstore.

    Args:
        frame: The `Frame`, which may be an average.
        out: The path to write. Without a `format`, its suffix decides: .keras, .weights.h5, .h5,
            .npz, .safetensors, .pt, .pth or .ckpt. A name that has no suffix, or ends in "/", gives
            a SavedModel.
        force: Whether to replace an existing output. In a folder, only the model's own files are
            replaced.
        input_signature: A list of `tf.TensorSpec` for a SavedModel, in place of the model's own
            inputs.
        extra_classes: The model's custom classes and functions, as a list or a dict by name.
        safe_mode: Whether to refuse to run code that the archive holds, such as a pickled class.
            Pass False only for an archive that you trust.
        part: The name of one model, submodel or submodule of the frame to export.
        format: Write the model as a library would. "transformers" gives a folder for
            `from_pretrained`, "lightning" a checkpoint, and "torch" a `state_dict` or the file that
            was imported. The first two include the trainer's state if the frame has it.
            "accelerate" gives back an imported folder for `load_state`.
        merge: Whether to write a PEFT model whole, with its LoRA adapter merged into its weights.
            A name that has no suffix then gives a folder for `from_pretrained`.

    Example:
        trajstore.export(run.best("val_loss"), "best.keras")
    """
    if not isinstance(frame, Frame):
        raise UsageTypeError(f"expected a Frame, such as run.at('17'), found {text.brief(frame)}.")
    location, stored = Location.of(out), unwrap(frame)
    kind = kind_of(location.name, format)
    if merge and kind == _SAVED_MODEL:
        kind = _TRANSFORMERS
    for base in stored.reader.base_models():
        outputs.refuse_replacing_base(base, location)
    with _staged(stored, kind, location, force) as staged:
        stored = merging.merged(stored) if merge else stored
        if kind == _TRANSFORMERS:
            os.mkdir(staged)
            hugging_face.write(stored, staged, part)
        elif kind == _ACCELERATE:
            os.mkdir(staged)
            accelerate.write(stored, staged, part)
        elif kind in _FOR_TORCH_SAVE:
            torch_files.write(_FOR_TORCH_SAVE[kind](stored, part), staged)
        elif kind == ".npz":
            arrays.write_npz(_arrays(stored, part), staged)
        elif kind == ".safetensors":
            arrays.write_safetensors(_arrays(stored, part), staged)
        elif kind == ".weights.h5" and stored.schema.tree == KERAS_STORE and part is None:
            imported.write_store(stored, staged)
        else:
            whole = kind in (".keras", ".h5")
            options = LoadOptions(extra_classes, safe_mode, whole, part)
            model = Player(options).show(stored)
            if whole and part is None:
                keras_models.add_imported_optimizer(stored, model)
            keras_models.write_model(stored, model, kind, staged, input_signature)
            if whole:
                keras_models.mend_sharing(stored, model, options, kind, staged)


def _staged(
    frame: StoredFrame, kind: str, out: Location, force: bool
) -> AbstractContextManager[str]:
    if isinstance(frame.origin, History):
        outputs.refuse_same(frame.origin.location, out)
    sources = frame.origin.locations
    if kind not in _FOLDERS:
        return outputs.staged_file(out, force, sources)
    if kind == _SAVED_MODEL and force:  # refuses a folder of other things before the model is built
        earlier_exports.of_saved_model(out, out.address, ["saved_model.pb"])
    return outputs.staged_folder(out, force, sources, partial(_FOLDERS[kind], out))


def kind_of(out: str, format: str | None) -> str:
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
    if format in _FOLDERS and suffix:
        raise UsageError(f"{out}: the format {format!r} is a folder. Leave out {suffix!r}.")
    if format not in _FOLDERS and (out.endswith("/") or (suffix or ".pt") not in _FOR_TORCH_SAVE):
        raise UsageError(f"{out}: the format {format!r} is a file of PyTorch's, such as model.pt.")
    return format


def _arrays(frame: StoredFrame, part: str | None) -> dict[str, Values]:
    names = {name: name for name in frame} if part is None else parts.weight_names(frame, part)
    if part is not None and not names:
        raise UsageError(f"{frame.title} has no part {part!r}. It has: {text.listing(frame)}.")
    own = list(names.values())
    return dict(
        zip(names, map(frame.unread, own) if frame.is_large else frame.read(own), strict=True)
    )
