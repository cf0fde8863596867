"""Recognizing a store's transient failures, which are worth another try."""

import errno
from collections.abc import Iterator

_STATUSES = {408, 429, *range(500, 600)}
# s3fs turns a busy or failing server into the first three.
_ERROR_NUMBERS = {"EBUSY", "EREMOTEIO", "ETIMEDOUT", "EAGAIN", "ENETDOWN", "ENETUNREACH"}
_ERROR_NUMBERS |= {"ENETRESET", "EHOSTDOWN", "EHOSTUNREACH"}
# The classes for a connection that failed or broke, in libraries that need not be installed:
# aiohttp, botocore, urllib3, httpx, Azure's and fsspec.
_TRANSPORT_CLASSES = {"ClientConnectionError", "ClientPayloadError", "ConnectionError"}
_TRANSPORT_CLASSES |= {"HTTPClientError", "IncompleteReadError", "ProtocolError", "TransportError"}
_TRANSPORT_CLASSES |= {"ServiceRequestError", "ServiceResponseError", "TimeoutError", "gaierror"}
_TRANSPORT_CLASSES |= {"error_temp", "EOFError"}  # FTP's
_LASTING_CLASSES = {"SSLError", "ClientSSLError"}


def is_known_to_pass(error: BaseException) -> bool:
    """Return whether an error, or its cause, comes from a busy server or a broken connection."""
    for cause in _causes(error):
        classes = {kind.__name__ for kind in type(cause).__mro__}
        if classes & _LASTING_CLASSES:
            return False
        if errno.errorcode.get(getattr(cause, "errno", None) or 0) in _ERROR_NUMBERS:
            return True
        if (status := _status(cause)) is not None:
            return status in _STATUSES
        if classes & _TRANSPORT_CLASSES:
            return True
    return False


def is_refusal(error: BaseException) -> bool:
    """Return whether a store has answered that these credentials may not do that."""
    is_gcs = type(error) is OSError and str(error).startswith("Forbidden")  # gcsfs has no class
    return is_gcs or isinstance(error, PermissionError) or _status(error) in (401, 403)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """Return the HTTP status of a failed request, where each library keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
    places = [(error, "status"), (error, "status_code"), (error, "code"), (response, "status_code")]
    statuses = (getattr(owner, name, None) for owner, name in places)
    return next((status for status in statuses if isinstance(status, int)), None)
