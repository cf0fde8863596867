"""Models into and out of `ray.train.Checkpoint`s, with the metadata that Ray's own classes use."""

import contextlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trajstore._base import optional, text
from trajstore._base.paths import stays_inside
from trajstore._checkpoints.importing import single
from trajstore._frameworks.keras import serving
from trajstore._frameworks.replay import LoadOptions, Player
from trajstore._history import checks
from trajstore._history.stored import StoredFrame
from trajstore._storage import local
from trajstore._storage.location import file_name
from trajstore.errors import (
    FormatError,
    MissingFileError,
    ModelError,
    NotFoundError,
    UsageError,
    UsageTypeError,
)
from trajstore.trajectory import Trajectory
from trajstore.trajectory.frame import Frame, unwrap
from trajstore.trajectory.trajectory import open_run_of

MODEL_KEY, _PREPROCESSOR_KEY = "_model_filename", "preprocessor_pkl"
FRAME_FILE = "frame.tar"
PathName = str | os.PathLike[str]
Metadata = Mapping[str, Any] | None


def to_checkpoint(source: Any, preprocessor: Any = None, metadata: Metadata = None) -> Any:
    """Return a `ray.train.Checkpoint` of a model or a frame.

    The checkpoint is in a new temporary folder, which is yours to delete.

    Args:
        source: A `Frame`, or a model or anything else that `Trajectory.append` takes.
        preprocessor: Any object to keep with the model. It is pickled.
        metadata: Values that JSON can hold, to add to the checkpoint's metadata.

    Example:
        checkpoint = trajstore.ray.to_checkpoint(run.best("val_loss"))
    """

    def write(folder: str) -> None:
        with Trajectory(os.path.join(folder, FRAME_FILE), "x") as run:
            if isinstance(source, Frame):
                open_run_of(run).writer.copy(stored := unwrap(source), stored.snapshot())
            else:
                run.append(source)

    return create(write, FRAME_FILE, preprocessor, metadata)


def write_frame(frame: StoredFrame, folder: str) -> None:
    """Make the folder a checkpoint of it."""
    with Trajectory(os.path.join(folder, FRAME_FILE), "x") as run:
        open_run_of(run).writer.copy(frame, frame.snapshot())
    checkpoint = optional.load(
        "ray.train", "a Ray checkpoint", "ray[train]"
    ).Checkpoint.from_directory(folder)
    checkpoint.set_metadata({MODEL_KEY: FRAME_FILE})


@contextlib.contextmanager
def reported_frame(checkpoint: Any) -> Iterator[StoredFrame | None]:
    """Yield a checkpoint's frame, or None unless our logger reported that checkpoint."""
    if checkpoint is None or checkpoint.get_metadata().get(MODEL_KEY) != FRAME_FILE:
        yield None
        return
    with checkpoint.as_directory() as folder, Trajectory(os.path.join(folder, FRAME_FILE)) as run:
        yield frame if (frame := unwrap(run[-1])).info.fields.run else None


def from_h5(path: PathName, preprocessor: Any = None, metadata: Metadata = None) -> Any:
    """Return a `ray.train.Checkpoint` with a copy of an .h5 model, in a new temporary folder.

    Args:
        path: The file that `model.save` wrote. A file of weights alone is refused.
        preprocessor: Any object to keep with the model. It is pickled.
        metadata: Values that JSON can hold, to add to the checkpoint's metadata.

    Example:
        model.save("model.h5")
        checkpoint = trajstore.ray.from_h5("model.h5")
    """
    name = _existing(path)
    if os.path.isdir(name):
        raise UsageError(f"{name}: expected an .h5 file, found a folder. Try `from_saved_model`.")
    h5py = optional.load("h5py", f"{name}: reading it")
    if not h5py.is_hdf5(name):
        raise FormatError(f"{name}: this is no .h5 file. Load the model, and call `to_checkpoint`.")
    with h5py.File(name) as opened:
        if "model_config" not in opened.attrs:
            raise FormatError(f"{name}: it has weights but no model. Write it with `model.save`.")
    stored = "model.h5"
    return create(lambda to: shutil.copy(name, f"{to}/{stored}"), stored, preprocessor, metadata)


def from_saved_model(path: PathName, preprocessor: Any = None, metadata: Metadata = None) -> Any:
    """Return a `ray.train.Checkpoint` with a copy of a SavedModel, in a new temporary folder.

    Args:
        path: The folder that holds `saved_model.pb`.
        preprocessor: Any object to keep with the model. It is pickled.
        metadata: Values that JSON can hold, to add to the checkpoint's metadata.

    Example:
        trajstore.export(run[-1], "saved_model/")
        checkpoint = trajstore.ray.from_saved_model("saved_model/")
    """
    name = _existing(path)
    if not os.path.isfile(os.path.join(name, "saved_model.pb")):
        found = "a folder without it" if os.path.isdir(name) else "a file. Try `from_h5`"
        raise UsageError(f"{name}: expected a folder with a saved_model.pb, found {found}.")
    return create(
        lambda to: shutil.copytree(name, to, dirs_exist_ok=True), ".", preprocessor, metadata
    )


def _existing(path: PathName) -> str:
    name = os.path.expanduser(file_name(path))
    if not os.path.exists(name):
        raise MissingFileError(f"{name}: there is no such file or folder.")
    return name


def create(
    write: Callable[[str], object], model_file: str, preprocessor: Any, metadata: Metadata
) -> Any:
    train = optional.load("ray.train", "a Ray checkpoint", "ray[train]")
    notes = checks.metadata("the checkpoint", metadata)
    if taken := [key for key in (MODEL_KEY, _PREPROCESSOR_KEY) if key in notes]:
        raise UsageError(
            f"`metadata` would overwrite the checkpoint's own {taken[0]!r}. Rename it."
        )
    if preprocessor is not None:
        try:
            notes[_PREPROCESSOR_KEY] = (
                optional.load("ray.cloudpickle", "it").dumps(preprocessor).hex()
            )
        except (TypeError, pickle.PicklingError) as error:
            raise UsageTypeError(
                f"cannot pickle the preprocessor: {text.first_line(error)}"
            ) from None
    with local.os_errors("the checkpoint", "write it"), contextlib.ExitStack() as undo:
        folder = tempfile.mkdtemp(prefix="trajstore-")
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        write(folder)
        checkpoint = train.Checkpoint.from_directory(folder)
        checkpoint.set_metadata({**notes, MODEL_KEY: model_file})
        undo.pop_all()
    return checkpoint


def get_model(
    checkpoint: Any,
    extra_classes: Any = None,
    *,
    safe_mode: bool = True,
    compile: bool = True,
    state: bool = False,
    part: str | None = None,
) -> Any:
    """Return the Keras model that a Ray checkpoint holds.

    Args:
        checkpoint: A `ray.train.Checkpoint` that this module or Ray's `TensorflowCheckpoint` made.
        extra_classes: The model's custom classes and functions, as a list or a dict by name.
        safe_mode: Whether to refuse to run code that the checkpoint holds, such as a pickled class.
            Pass False only for a checkpoint that you trust.
        compile: Whether to compile the model as it was compiled in training.
        state: Whether to bring back the optimizer and the random state too.
        part: The name of one model in a frame that has several, or of a submodel.

    Example:
        checkpoint = trajstore.ray.to_checkpoint(model)
        predictions = trajstore.ray.get_model(checkpoint).predict(x)
    """
    name = _metadata(checkpoint, MODEL_KEY)[MODEL_KEY]
    inside = isinstance(name, str) and stays_inside(name) and not os.path.splitdrive(name)[0]
    if name != "." and not inside:
        raise FormatError(f"{checkpoint.path}: its model, {name!r:.80}, is not inside it.")
    player = Player(LoadOptions(extra_classes, safe_mode, compile, part, state))
    with checkpoint.as_directory() as folder:
        path = _existing(os.path.normpath(os.path.join(folder, name)))
        if name != "." and os.path.isdir(path):
            raise FormatError(f"{path}: expected the model's file, found a folder.")
        if name == "." and not serving.loads_with_layers(path):
            return serving.for_inference(path)
        if (frame := single.read_checkpoint(path)) is not None:
            return player.show(frame)
        with Trajectory(path) as run:
            return player.show(unwrap(run[-1]))


def get_preprocessor(checkpoint: Any, *, safe_mode: bool = True) -> Any:
    """Return the preprocessor that a Ray checkpoint holds, or None if it has none.

    Args:
        checkpoint: A `ray.train.Checkpoint` that this module or Ray's `TensorflowCheckpoint` made.
        safe_mode: Whether to refuse to unpickle the preprocessor, which can run any code. To get
            it, pass False, and only for a checkpoint that you trust.

    Example:
        checkpoint = trajstore.ray.to_checkpoint(model, preprocessor={"scale": 255})
        preprocessor = trajstore.ray.get_preprocessor(checkpoint, safe_mode=False)
    """
    pickled = _metadata(checkpoint, MODEL_KEY, _PREPROCESSOR_KEY).get(_PREPROCESSOR_KEY)
    if pickled is None:
        return None
    if safe_mode:
        raise ModelError(
            f"{checkpoint.path}: its preprocessor is a pickle, which can run any code. If you "
            "trust the checkpoint, pass safe_mode=False."
        )
    try:
        return pickle.loads(bytes.fromhex(pickled))
    except Exception as error:
        raise ModelError(
            f"{checkpoint.path}: cannot unpickle its preprocessor ({text.first_line(error)})."
        ) from error


def _metadata(checkpoint: Any, *any_of: str) -> dict[str, Any]:
    if not hasattr(checkpoint, "as_directory"):
        raise UsageTypeError(
            f"expected a ray.train.Checkpoint, found {text.brief(checkpoint)}. "
            "`Checkpoint(path)` makes one of a folder."
        )
    if (info := checkpoint.filesystem.get_file_info(checkpoint.path)).is_file:
        raise UsageError(f"{checkpoint.path}: expected a checkpoint's folder, found a file.")
    if info.type.name == "NotFound":
        raise MissingFileError(f"{checkpoint.path}: there is no such checkpoint. Did Ray prune it?")
    notes: dict[str, Any] = checkpoint.get_metadata()
    if not any(key in notes for key in any_of):
        raise NotFoundError(
            f"{checkpoint.path}: its metadata has no {MODEL_KEY!r}, only {text.listing(notes)}. "
            "`set_metadata` overwrites that; use `update_metadata`."
        )
    return notes
