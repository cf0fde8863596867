"""The error for stored data that only a later release can read."""

from trajstore.errors import FormatError


class TooNewError(FormatError):
    """Raised by code that does not know the file's name, which its caller adds."""
