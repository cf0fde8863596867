"""`CSVLogger`'s file over a restart: it must keep its rows, and get none twice."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trajstore._base import text
from trajstore._storage import local


class CsvLog:
    """Make it before the fit begins, when `CSVLogger` would empty the file."""

    def __init__(self, callback: Any) -> None:
        self._callback, self._path = callback, Path(callback.filename)
        # They may be those of a fit that an exception ended before `release`.
        self._own = vars(callback).setdefault(
            "_trajstore_own", (callback.append, callback.append_header)
        )
        callback.append = True

    def start_afresh(self) -> None:
        if self.release() is False:
            self._reopen()

    def release(self) -> bool | None:
        """Give back the callback's own settings. Returns whether it appends, the first time."""
        if vars(self._callback).pop("_trajstore_own", None) is None:
            return None
        self._callback.append, header = self._own
        if not self._callback.append:
            self._callback.append_header = header
        return bool(self._callback.append)

    def state(self) -> dict[str, Any]:
        rows = self._path.read_bytes() if self._path.is_file() else b""
        return {"file": str(self._path), "rows": rows}

    def go_on(self, stored: Mapping[str, Any] | None, epoch: int) -> None:
        """Drop the rows of the epochs that are run again, from `epoch` on."""
        if "://" in self._callback.filename:
            text.warn(f"{self._callback.filename}: epochs that are run again get a second row.")
            return
        self._callback.csv_file.close()
        with local.os_errors(str(self._path), "take up the log"):
            now = self._path.read_bytes() if self._path.is_file() else b""
            then = stored["rows"] if stored and stored["file"] == str(self._path) else None
            if then is not None and then.startswith(now):  # lost, as with the machine's own disk
                with open(self._path, "ab") as file:
                    file.write(then[len(now) :])
            elif now:
                known = len(then) if then is not None and now.startswith(then) else None
                os.truncate(self._path, self._end_of_kept_rows(now, known, epoch))
        self._reopen()

    def _end_of_kept_rows(self, data: bytes, known: int | None, epoch: int) -> int:
        """Only rows that count up from `epoch` to the file's end are this fit's."""
        rows = data[known or 0 : data.rfind(b"\n") + 1].splitlines(keepends=True)
        firsts = [row.partition(self._callback.sep.encode())[0] for row in rows]
        if known is not None:
            start = int(firsts[:1] == [b"epoch"])
        else:
            start = max((i for i, first in enumerate(firsts) if first == b"%d" % epoch), default=0)
        if firsts[start:] != [b"%d" % n for n in range(epoch, epoch + len(rows) - start)]:
            start = len(rows)
        return (known or 0) + sum(map(len, rows[:start]))

    def _reopen(self) -> None:
        self._callback.csv_file.close()
        self._callback.on_train_begin({})
