"""Writing a frame's Keras model as a .keras or .h5 file, or as a SavedModel."""

import os
from dataclasses import replace
from typing import Any

from trajstore._base import text
from trajstore._base.types import STATE
from trajstore._checkpoints.formats import torch_models
from trajstore._frameworks.keras import serving, shared_files
from trajstore._frameworks.keras.structure import Structure, outline, repeated_calls
from trajstore._frameworks.replay import LoadOptions, Player
from trajstore._frameworks.restore import Restorer
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError, TrajstoreError

SAVED_MODEL = "SavedModel"


def add_imported_optimizer(frame: StoredFrame, model: Any) -> None:
    """Restore the optimizer's state that an imported file had, so that it is exported too."""
    whole = torch_models.with_any_state(frame) if frame.info.fields.source else None
    keys = (one.key for one in whole.of_role(STATE).specs()) if whole is not None else ()
    if whole is not None and any(not key.startswith("metrics/") for key in keys):
        try:
            Restorer(model, state=True).restore(whole)
        except ModelError as error:
            text.warn(f"exporting it without its optimizer's state. {error}")


def mend_sharing(
    frame: StoredFrame, model: Any, options: LoadOptions, kind: str, path: str
) -> None:
    """Write the file again with copies of shared layers, if Keras cannot load them as shared.

    With some shared layers, Keras fails to load its own file, or loads it as another model.
    """
    structure = Structure(model)
    if not structure.tied or shared_files.keep_sharing(model, path):
        return
    copies = Player(replace(options, share=False)).show(frame)
    os.remove(path)
    write_model(frame, copies, kind, path, None)
    if apart := structure.tied.keys() - Structure(copies).tied.keys():
        firsts = {structure.tied[key] for key in apart}
        names = [one.name for one in structure.bindings if one.key in firsts]
        text.warn(
            f"{frame.title}: this Keras cannot keep {text.listing(names)} shared in a {kind} file, "
            "so each place has a copy. The outputs are the same, but the copies would train "
            "apart. To train on, use `load`, or export .weights.h5."
        )


def write_model(frame: StoredFrame, model: Any, kind: str, path: str, signature: Any) -> None:
    if not model.built and not model.weights:
        raise ModelError(f"{frame.title}: the model is not built, so it cannot be exported.")
    repeating = [layer.name for _, layer in outline(model) if repeated_calls(layer)]
    if repeating and kind in (".keras", ".h5"):
        raise ModelError(
            f"{frame.title}: the Sequential {repeating[0]!r} calls a layer twice, and Keras would "
            f"load a {kind} file of it with one call. Export .weights.h5 or a SavedModel."
        )
    try:
        if kind == SAVED_MODEL:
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
