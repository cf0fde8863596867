"""The metrics that a fit has logged since its last frame, until they are written together."""

import os
import time
from collections.abc import Mapping

from trajstore._formats.log_blocks import Block, Entry
from trajstore._history.writer import Writer

# A write takes about a kilobyte besides the values, so it is put off this long.
_SECONDS, _MOST_VALUES = 10.0, 1 << 14
_TICKS_A_SECOND = 64  # coarser times take less room


class WaitingLogs:
    def __init__(self, writer: Writer, fit: int) -> None:
        self._writer, self._fit, self._attempt = writer, fit, os.urandom(4).hex()
        self._entries: list[Entry] = []
        self._for_the_frame: dict[str, float] = {}
        self._values, self._written = 0, time.monotonic()

    def add(
        self, progress: int, step: int | None, epoch: int | None, metrics: Mapping[str, float]
    ) -> None:
        now = round(time.time() * _TICKS_A_SECOND) / _TICKS_A_SECOND
        self._entries.append(Entry(progress, step, epoch, now, dict(metrics)))
        self._values += len(metrics) + len(Entry._fields)

    def add_to_the_frame(self, metrics: Mapping[str, float]) -> None:
        self._for_the_frame |= metrics

    @property
    def is_due(self) -> bool:
        is_late = time.monotonic() - self._written >= _SECONDS or self._values >= _MOST_VALUES
        return bool(self._for_the_frame) or (is_late and bool(self._entries))

    def write(self, label: str | None) -> None:
        """Queue what is waiting. `label` is that of the fit's last frame."""
        entries, late, values = self._entries, self._for_the_frame, self._values
        self._entries, self._for_the_frame, self._values = [], {}, 0
        self._written = time.monotonic()
        if late and label is not None:
            self._writer.add_missing_metrics(label, late)
        if entries:
            self._writer.write_logs(
                lambda: [Block(self._id_of(label), self._fit, self._attempt, entries)], values
            )

    def _id_of(self, label: str | None) -> str | None:
        """Return a frame's id; or if its write has failed, the id of the last one that is there."""
        group = self._writer.group.reader
        serial = None if label is None else group.serial_of(label)
        serial = group.total() - 1 if serial is None else serial
        return group.with_dropped(serial, serial + 1)[0].id if serial >= 0 else None
