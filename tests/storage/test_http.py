"""What goes over the wire, seen by a server on this machine that keeps each request as it came."""

import contextlib
import http.server
import pickle
import re
import threading
import warnings
from pathlib import Path

import pytest

import trajstore
from tests.support import arrays
from trajstore import errors

FRAMES = arrays.drifting(4, shapes={"w": (300, 500)})
SIGNED = "/a%2Fb%7e/./run.tar?name=x%3b+y%2A%3D%27&type=a%2Fb&k={1|2}::z&Signature=hush%2B%3D"
CACHES = ["simplecache", "filecache", "blockcache", "cached"]


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.base = f"http://127.0.0.1:{self.server_port}"
        self.data, self.target, self.redirect = b"", "/run.tar", None
        self.head = self.ranges = self.length = True
        self.etag, self.shift, self.copies = False, 0, 1
        self.requests, self.sent = [], 0


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self):
        server, target = self.server, self.requestline.split(" ", 1)[1].rpartition(" ")[0]
        server.requests.append((self.command, target, self.headers))
        if target == "/moved":
            return self.answer(302, Location=server.redirect, Content_Length=0)
        if target != server.target or (self.command == "HEAD" and not server.head):
            return self.answer(403, Content_Length=0)
        data, headers = server.data, {"ETag": hash(server.data)} if server.etag else {}
        if asked := server.ranges and re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            first = max(0, int(asked[1]) - server.shift)
            data = data[first : first + int(asked[2]) - int(asked[1]) + 1]
            headers["Content_Range"] = f"bytes {first}-{first + len(data) - 1}/{len(server.data)}"
        if server.length or self.command == "HEAD":
            headers["Content_Length"] = len(data) * server.copies
        self.answer(206 if asked else 200, **headers)
        with contextlib.suppress(OSError):
            for _ in range(server.copies * (self.command == "GET")):
                server.sent += len(data)
                self.wfile.write(data)

    do_HEAD = do_GET


@pytest.fixture
def server(path):
    with Server() as server:
        arrays.write(path, FRAMES[:3])
        server.data = path.read_bytes()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_holds(run, frames):
    for frame, expected in zip(run, frames, strict=True):
        arrays.assert_same_frame(frame, expected)


def cached(server, cache, path, **options):
    options = {cache: {"cache_storage": str(path.parent / "cache"), **options}}
    return trajstore.Trajectory(f"{cache}::{server.base}/run.tar", storage_options=options)


@pytest.mark.parametrize("head", [True, False])
@pytest.mark.parametrize("chain", ["", "simplecache::", "blockcache::"])
@pytest.mark.parametrize("way", ["direct", "absolute redirect", "relative redirect"])
def test_signed_url_is_sent_as_given(server, way, chain, head):
    # Resolving a relative redirect removes "/./", in every client.
    server.target = SIGNED.replace("/./", "/") if "relative" in way else SIGNED
    server.head, server.redirect = head, server.base * ("absolute" in way) + server.target
    run = trajstore.Trajectory(chain + server.base + (SIGNED if way == "direct" else "/moved"))
    run.refresh()
    assert_holds(run, FRAMES[:3])
    asked = {target.partition(".segments/")[0] for _, target, _ in server.requests}
    assert asked <= {server.target, "/moved"}
    if not chain:
        assert all(headers["Range"] for method, _, headers in server.requests if method == "GET")


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize(
    ("typed", "sent"),
    [("/my run é|%41.tar?a=b c", "/my%20run%20%C3%A9%7C%41.tar?a=b%20c"), ("/5%.tar", "/5%25.tar")],
)
def test_what_cannot_be_sent_is_escaped(server, typed, sent, redirected):
    server.target, server.redirect = sent, typed.encode().decode("latin-1")
    assert len(trajstore.Trajectory(server.base + ("/moved" if redirected else typed))) == 3


@pytest.mark.parametrize("nested", [False, True])
def test_credentials_and_options_still_arrive(server, nested):
    options = {"headers": {"X-One": "1"}, "client_kwargs": {"headers": {"X-Two": "2"}}}
    url = server.base.replace("//", "//me:p%40ss@") + "/run.tar"
    trajstore.Trajectory(url, storage_options={"http": options} if nested else options)
    seen = {(h["X-One"], h["X-Two"], h["Authorization"]) for _, _, h in server.requests}
    assert seen == {("1", "2", "Basic bWU6cEBzcw==")}


@pytest.mark.parametrize("chain", ["", "filecache::"])
def test_refusal_leaves_out_the_signature(server, chain):
    server.redirect = "/other name?key=a hush"
    for target in (SIGNED, "/moved", "/a b?key=a hush"):
        with pytest.raises(errors.StorageError, match="403") as raised:
            trajstore.Trajectory(chain + server.base + target)
        assert "hush" not in str(raised.value)


@pytest.mark.parametrize("chain", ["", "blockcache::"])
@pytest.mark.parametrize(("head", "length"), [(True, True), (True, False), (False, True)])
def test_server_without_ranges_is_refused_without_a_download(server, chain, head, length):
    server.ranges, server.head, server.length, server.copies = False, head, length, 500
    with pytest.raises(errors.StorageError, match="does not serve byte ranges"):
        trajstore.Trajectory(f"{chain}{server.base}/run.tar")
    assert server.sent < 500 * len(server.data) / 10  # what the sockets' buffers took


def test_other_bytes_than_those_asked_for_are_refused(server):
    server.shift = 512
    with pytest.raises(errors.StorageError, match="does not serve byte ranges"):
        trajstore.Trajectory(f"{server.base}/run.tar")


@pytest.mark.parametrize("cache", CACHES)
def test_cache_is_used_and_never_hides_a_newer_upload(server, path, cache):
    assert_holds(run := cached(server, cache, path), FRAMES[:3])
    server.sent = 0
    run.refresh()
    assert_holds(pickle.loads(pickle.dumps(run)), FRAMES[:3])
    assert_holds(cached(server, cache, path), FRAMES[:3])
    assert server.sent < 20_000
    arrays.write(path, FRAMES[3:], "a")
    server.data = path.read_bytes()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", errors.TrajstoreWarning)
        run.refresh()
        assert_holds(run, FRAMES)
        assert_holds(cached(server, cache, path), FRAMES)
    is_skipped = any("blockcache holds another version" in str(one.message) for one in warned)
    assert is_skipped == (cache in ("blockcache", "cached"))


@pytest.mark.parametrize("cache", CACHES[:2])
@pytest.mark.parametrize(("ranges", "etag"), [(True, False), (False, True), (False, False)])
def test_copy_of_the_same_size_is_replaced(server, path, cache, ranges, etag):
    server.ranges, server.etag = ranges, etag
    for value in (1, 2):
        arrays.write(path, [{"w": FRAMES[0]["w"], "n": value}])
        server.data = path.read_bytes().ljust(700_000, b"x") if not ranges else path.read_bytes()
        if value == 1:
            run = cached(server, cache, path)
        run.refresh()
        assert run[0]["n"] == value
    copy = max((path.parent / "cache").iterdir(), key=lambda file: file.stat().st_size)
    written = copy.stat().st_mtime_ns
    assert cached(server, cache, path)[0]["n"] == 2
    assert copy.stat().st_mtime_ns == written or not (ranges or etag)


def test_old_copy_in_a_read_only_cache_is_skipped_and_kept(server, path):
    cached(server, "simplecache", path)
    (copy,) = Path(path.parent, "cache").iterdir()
    arrays.write(path, FRAMES)
    old, server.data = server.data, path.read_bytes()
    folders = [str(copy.parent), str(path.parent / "own")]
    with pytest.warns(errors.TrajstoreWarning, match="simplecache holds another version"):
        assert_holds(cached(server, "simplecache", path, cache_storage=folders), FRAMES)
    assert copy.read_bytes() == old


def test_decompressing_cache_is_refused_by_name(server, path):
    with pytest.raises(errors.UsageError, match="filecache with `compression`"):
        cached(server, "filecache", path, compression="gzip")
