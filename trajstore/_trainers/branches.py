"""The frame that a branch starts from."""

from trajstore._history.history import History
from trajstore._history.state_files.reading import StateFiles
from trajstore._history.stored import StoredFrame


def with_any_state(parent: StoredFrame | None) -> StoredFrame | None:
    """Return a branch's parent with its training state, or None if it has none."""
    if parent is None or not isinstance(parent.origin, History):
        return None
    history = parent.origin.independent_reader()  # the script may have closed the archive since
    frame = history.frame(parent.index)
    if frame.info.id != parent.info.id:
        return None
    return frame if frame.info.has_state else StateFiles(history).read(frame.info.id)
