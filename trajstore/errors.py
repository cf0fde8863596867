"""Everything that trajstore raises. Each error also inherits the builtin a caller would catch."""

from trajstore import _secrets


class TrajstoreError(Exception):
    """The base of all errors. A URL in the message loses its user, password and query."""

    def __init__(self, *arguments: object) -> None:
        safe = (_secrets.without_credentials(a) if isinstance(a, str) else a for a in arguments)
        super().__init__(*safe)


class UsageError(TrajstoreError, ValueError):
    """An argument has a value that cannot work, or the archive is closed or read-only."""


class UsageTypeError(TrajstoreError, TypeError):
    """An argument is of the wrong kind."""


class NotFoundError(TrajstoreError, KeyError):
    """No frame, tensor, metric or group has this name."""

    def __str__(self) -> str:
        # KeyError would put the whole sentence in quotes.
        return Exception.__str__(self)


class PositionError(TrajstoreError, IndexError):
    """A position is out of range."""


class FormatError(TrajstoreError, ValueError):
    """The file is not an archive, or needs a newer trajstore."""


class DamageError(TrajstoreError, ValueError):
    """Stored bytes fail their checksum or break the format's rules."""


class StorageError(TrajstoreError, OSError):
    """The operating system refused to open, read or write a file."""


class MissingFileError(StorageError, FileNotFoundError):
    """The file does not exist."""


class ExistingFileError(StorageError, FileExistsError):
    """The file exists and may not be replaced."""


class LockedError(StorageError, BlockingIOError):
    """Another writer has the archive open."""


class ModelError(TrajstoreError, ValueError):
    """A model cannot be stored or rebuilt, or does not fit a frame."""


class BaseModelError(TrajstoreError, ValueError):
    """The base that tensors stand on is not on this machine, or has other values than it had."""


class MissingPackageError(TrajstoreError, ImportError):
    """An optional package is needed."""


class TrajstoreWarning(UserWarning):
    """The base of all warnings: the work went on, but not quite as asked."""


class InexactResumeWarning(TrajstoreWarning):
    """A resumed run goes on, but will not repeat what an unbroken run would have done."""
