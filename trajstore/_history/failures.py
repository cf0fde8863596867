"""What went wrong in the background, kept for the caller's next call."""

import traceback
from collections.abc import Callable

from trajstore._base import text
from trajstore._storage.local import storage_error
from trajstore.errors import StorageError, TrajstoreError

_Failure = tuple[str, Exception]  # what could not be done, and why


class Failures:
    def __init__(self, name: str) -> None:
        self._name = name
        self._unreported: list[_Failure] = []
        self._standing: _Failure | None = None  # the first since writing last worked

    def __bool__(self) -> bool:
        return bool(self._unreported)

    def run(self, action: str, job: Callable[[], object]) -> bool:
        """Do a job, and return whether it worked. If not, `action` completes "cannot ..."."""
        try:
            job()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the frame's arrays
            self._unreported.append((action, error))
            self._standing = self._standing or (action, error)
            return False
        if self._standing and self._standing[0] == action:
            self._standing = None
        return True

    def writing_works(self) -> None:
        self._standing = None

    def take(self) -> TrajstoreError:
        failures, self._unreported = self._unreported, []
        return self._error(failures)

    def standing(self) -> TrajstoreError | None:
        return self._error([self._standing]) if self._standing else None

    def _error(self, failures: list[_Failure]) -> TrajstoreError:
        action, cause = " or ".join(dict.fromkeys(a for a, _ in failures)), failures[0][1]
        error: TrajstoreError
        if isinstance(cause, TrajstoreError):
            kind = next(k for k in type(cause).__mro__ if k.__module__ == "trajstore.errors")
            error = kind(
                f"{self._name}: cannot {action}: {str(cause).removeprefix(f'{self._name}: ')}"
            )
        elif isinstance(cause, OSError):
            advice = " Earlier frames are kept, and appending goes on once the cause is gone."
            error = storage_error(self._name, action, cause, advice)
        else:
            error = StorageError(f"{self._name}: cannot {action}: {text.first_line(cause)}")
        error.__cause__ = cause
        return error
