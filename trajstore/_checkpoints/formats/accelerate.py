"""A folder for Accelerate's `load_state`."""

from trajstore._base import text
from trajstore._checkpoints.formats import hugging_face, torch_models
from trajstore._frameworks.trees import Builder
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError


def write(frame: StoredFrame, folder: str, part: str | None) -> None:
    """Write the files of a folder that `save_state` made, as they were imported."""
    stored = Builder(torch_models.with_any_state(frame))
    kinds = stored.file_kinds()
    if part is not None or not any(name.startswith("random_states") for name in kinds):
        raise UsageError(
            f"{frame.title}: the format 'accelerate' gives back a whole folder of `save_state` "
            "that was imported. For a model alone, use 'transformers' or 'torch'."
        )
    if lacking := [name for name in kinds if not stored.has_file(name)]:
        raise UsageError(
            f"{frame.title} lacks {text.listing(lacking)}, so Accelerate could not resume from it. "
            "Import its folder with --state all, or export a frame that has its state."
        )
    hugging_face.write_files(stored, kinds, folder)
