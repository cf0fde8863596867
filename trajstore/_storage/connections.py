"""fsspec's file system for a URL, with retries and errors that say what went wrong."""

import contextlib
import errno
import functools
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from trajstore._base import optional, text, threads
from trajstore._base.system import hold_during_fork
from trajstore._storage import caches, passing_errors
from trajstore._storage.location import Location
from trajstore.errors import MissingFileError, MissingPackageError, StorageError, UsageError

T = TypeVar("T")

RETRY_SECONDS = (0.2, 0.6, 2.0, 6.0)
# The file systems that are not asynchronous, such as FTP and tar, share one connection or cursor.
_one_at_a_time = threading.Lock()
hold_during_fork(_one_at_a_time)
# The last link of a chain, if it is HTTP: it runs to the end, whatever its query holds.
HTTP = re.compile(r"(|.*?::)((https?)://.*)", re.DOTALL)


class NoRangesError(Exception):
    """The server answered a request for some bytes with others, or with all of them."""


def has_neighbours(location: Location) -> bool:
    """Return whether a URL's folder can be listed, as a web server's or a zip file's cannot."""
    return not HTTP.match(location.address) and "::" not in location.address.partition("://")[2]


class Connection:
    is_parallel: bool

    def __init__(self, location: Location, *, skips_cache: bool = False) -> None:
        self._location, self.name, self._skips_cache = location, location.name, skips_cache
        self._url = location.address
        self._connect()

    def _connect(self) -> None:
        core = optional.load("fsspec.core", f"{self.name}: a URL")
        try:
            self._system, self._key = _file_system(core, self._location)
        except ImportError as error:
            raise MissingPackageError(f"{self.name}: {self._reason(error)}") from None
        except OSError as error:
            raise self._error("open it", error, 1) from None
        except Exception as error:
            raise UsageError(
                f"{self.name}: fsspec cannot use it ({self._reason(error)})."
            ) from None
        self._pid, self._origin = os.getpid(), caches.origin(self._system)
        if getattr(self._origin, "async_impl", False):
            _keep_working_at_exit(self._origin.loop)
        if self._skips_cache:
            self._system = self._origin
        # Threads would read a cache's copy while another is still writing it.
        is_cached = self._system is not self._origin
        self.is_parallel = not is_cached and getattr(self._system, "async_impl", False)

    def _patiently(self, action: str, attempt: Callable[[], T]) -> T:
        if self._pid != os.getpid():  # a connection does not survive a fork
            self._connect()
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                with contextlib.nullcontext() if self.is_parallel else _one_at_a_time:
                    return attempt()
            except Exception as error:  # each file system has errors of its own
                if not passing_errors.is_known_to_pass(error):
                    raise self._error(action, error, 1) from None
                if (wait := next(waits, None)) is None:
                    raise self._error(action, error, len(RETRY_SECONDS) + 1) from None
            time.sleep(wait)

    def matches(self) -> list[str]:
        """List the URLs that match this one, in which only `*` stands for other characters."""
        self._system.invalidate_cache()
        pieces = self._key.split("*")
        pattern = "*".join(re.sub(r"[][?]", "?", piece) for piece in pieces)
        is_meant = re.compile(".*".join(map(re.escape, pieces))).fullmatch
        keys = filter(is_meant, self._patiently("list it", lambda: self._system.glob(pattern)))
        start = self._url[: len(self._url) - len(self._key)]
        return [start + key for key in sorted(keys)]

    def _error(self, action: str, error: Exception, tries: int) -> StorageError:
        cause = _cause(error)
        if isinstance(cause, NoRangesError):
            return StorageError(
                f"{self.name}: the server does not serve byte ranges. Download the archive first, "
                "or put simplecache:: before the URL."
            )
        if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) in (404, 410):
            missing = MissingFileError(f"{self.name}: cannot {action}: there is no such object.")
            missing.errno = errno.ENOENT
            return missing
        advice = (
            f" Gave up after {tries} tries." if tries > 1 else " Check the URL and credentials."
        )
        ours = StorageError(f"{self.name}: cannot {action}: {self._reason(cause)}.{advice}")
        ours.errno = errno.EACCES if passing_errors.is_refusal(cause) else None
        ours.errno = errno.EAGAIN if tries > 1 else ours.errno
        return ours

    def _reason(self, error: BaseException) -> str:
        """Return an error's message without the URL, which may hold a signature."""
        return re.sub(r",? ?(url=)?(URL\()?'?\w+://\S+|\?\S+", "", text.first_line(error))


@functools.cache
def _keep_working_at_exit(loop: Any) -> None:
    """Let an event loop look up a host's name while Python exits, which it does in its executor."""
    if loop is not None:
        loop.call_soon_threadsafe(loop.set_default_executor, threads.LastingExecutor())


def _file_system(core: Any, location: Location) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and what that calls the object."""
    if not (found := HTTP.match(location.address)):
        system, key = core.url_to_fs(location.address, **location.options)
        return system, key
    core.get_filesystem_class("http")  # says what to install
    from trajstore._storage import http

    chain, target, protocol = found[1], http.sendable(found[2]), found[3]
    options = dict(location.options)
    own = options.pop(protocol, {})
    options = {**options, protocol: http.options(own)} if chain else http.options(own | options)
    if "://" in chain:  # a file inside the one at the URL
        system, key = core.url_to_fs(chain + target, **options)
        return system, key
    # fsspec would split the URL at any "::" in it.
    return core.url_to_fs(f"{chain}{protocol}://", **options)[0], target


def _cause(error: BaseException) -> BaseException:
    """Return the real error behind a FileNotFoundError from HTTP, or else the error itself.

    fsspec reports any failure to look at an HTTP file as a missing file.
    """
    cause = error.__cause__
    from_http = type(cause).__module__.startswith("aiohttp") or isinstance(
        cause, OSError | TypeError
    )
    return cause if isinstance(error, FileNotFoundError) and cause and from_http else error
