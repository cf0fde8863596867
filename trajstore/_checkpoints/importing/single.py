"""One checkpoint file as a frame, to compare with."""

import contextlib
import os

from trajstore._base.types import TF_CHECKPOINT
from trajstore._checkpoints.importing import discovery
from trajstore._formats import opening
from trajstore._history import memory
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location
from trajstore.errors import FormatError


def read_checkpoint(name: str) -> StoredFrame | None:
    """Read a checkpoint as a frame in memory, or return None if the path is no checkpoint."""
    # An archive may have any name, such as run.ckpt.
    with contextlib.suppress(FormatError):
        if os.path.isfile((location := Location.of(name)).address) and opening.is_packed(location):
            return None
    found = discovery.single(name)
    return memory.frame_of(name, found.name, found.read(with_state=True)[0]) if found else None


def named_like(frame: StoredFrame, other: StoredFrame) -> StoredFrame:
    """Rename a TensorFlow checkpoint's tensors by loading it into the other frame's model.

    Only a live model can tell what the checkpoint's keys mean.
    """
    if frame.schema.tree != TF_CHECKPOINT or other.schema.tree == TF_CHECKPOINT:
        return frame
    if not other.reader.models():
        return frame
    from trajstore._frameworks.capture import Capturer
    from trajstore._frameworks.replay import LoadOptions, Player
    from trajstore._frameworks.restore import Restorer

    model = Player(LoadOptions(compile=False)).show(other)
    Restorer(model).restore(frame)
    title = frame.origin.title
    return memory.frame_of(title, frame.label, Capturer(title).snapshot(model))
