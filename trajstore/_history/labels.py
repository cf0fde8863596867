"""Which labels of a group are taken, by frames that are written or still queued."""

from trajstore._formats.protocol import GroupReader
from trajstore._history.queue import WriteQueue
from trajstore.errors import UsageError


class Labels:
    """The labels in use, looked up each time in the group and in the write queue.

    Nothing is kept here, so no interruption can leave a label taken.
    """

    def __init__(self, group: GroupReader, queue: WriteQueue) -> None:
        self._group, self._queue = group, queue

    def any(self) -> bool:
        return bool(self._queue.labels(self._group.name) or len(self._group))

    def is_used(self, label: str) -> bool:
        # The queue first: a frame leaves it only once it is written.
        return label in self._queue.labels(self._group.name) or self.is_stored(label)

    def is_stored(self, label: str) -> bool:
        return self._group.serial_of(label) is not None or self._group.tagged(label) is not None

    def next_number(self) -> str:
        queued = self._queue.labels(self._group.name)
        while True:
            count = self._group.total()
            number = count + sum(self._group.serial_of(label) is None for label in queued)
            if count == self._group.total():  # or one landed while we counted
                break
        while str(number) in queued or self.is_stored(str(number)):
            number += 1
        return str(number)

    def check_new(self, title: str, label: str, supersede: bool) -> None:
        if not supersede and self.is_used(label):
            raise taken(title, label)
        if self._group.labelled(label) is None and self._group.tagged(label) is not None:
            raise UsageError(
                f"{title}: {label!r} is a tag, so it cannot be a label. Choose another."
            )


def taken(title: str, label: str) -> UsageError:
    return UsageError(
        f"{title}: the label {label!r} is taken. Choose another, or use `save_weights` to "
        "supersede that frame."
    )
