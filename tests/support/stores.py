"""Stores of fsspec that misbehave as real ones do, and a real FTP server."""

import contextlib
import logging
import os
import threading

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


class Killed(Exception):
    pass


class Store(MemoryFileSystem):
    """A store in memory that notes its requests. After `changes_left` changes it answers none."""

    protocol, root_marker, cachable = "store", "/", False
    requests, changes_left = [], None

    @classmethod
    def fresh(cls, folder="lr=[0.1]"):
        """Return the URL of an archive in an empty store."""
        cls.store, cls.pseudo_dirs, cls.requests, cls.changes_left = {}, [""], [], None
        fsspec.register_implementation(cls.protocol, cls, clobber=True)
        return f"{cls.protocol}://bucket/{folder}/run.tar"

    @classmethod
    def _strip_protocol(cls, path):
        return MemoryFileSystem._strip_protocol(path.removeprefix(f"{cls.protocol}://"))

    def _note(self, kind, path):
        own = type(self)
        if own.changes_left == 0:
            raise Killed
        if not path.endswith("/writer"):  # the lease, which goes by the clock
            own.requests.append((kind, self._strip_protocol(path)))
            if own.changes_left and kind in ("put", "delete"):
                own.changes_left -= 1

    def makedirs(self, path, exist_ok=False):
        return

    def cat_file(self, path, start=None, end=None, **options):
        self._note("get", path)
        return super().cat_file(path, start, end)

    def pipe_file(self, path, value, mode="overwrite", **options):
        self._note("put", path)
        super().pipe_file(path, value, mode)

    def rm_file(self, path):
        self._note("delete", path)
        with contextlib.suppress(FileNotFoundError):
            super().rm_file(path)

    def ls(self, path, detail=True, **options):
        self._note("list", path)
        return super().ls(path, detail, **options)

    def find(self, path, detail=False, **options):
        self._note("list", path)
        top = self._strip_protocol(path).rstrip("/")
        names = sorted(one for one in list(self.store) if f"{one}/".startswith(f"{top}/"))
        return {one: self.info(one) for one in names} if detail else names


@contextlib.contextmanager
def ftp_server(folder):
    """Yield the URL of a folder that anybody may write to."""
    from pyftpdlib import authorizers, handlers, ioloop, servers

    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    users = authorizers.DummyAuthorizer()
    users.add_user("tests", "made-up", os.fspath(folder), perm="elradfmw")
    handler = type("Handler", (handlers.FTPHandler,), {"authorizer": users})
    server = servers.FTPServer(("127.0.0.1", 0), handler, ioloop.IOLoop())
    stop = threading.Event()

    def serve():
        while not stop.is_set():
            server.serve_forever(0.02, blocking=False, handle_exit=False)
        server.close_all()

    (thread := threading.Thread(target=serve, daemon=True)).start()
    try:
        yield f"ftp://tests:made-up@127.0.0.1:{server.address[1]}"
    finally:
        stop.set()
        thread.join()
