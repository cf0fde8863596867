"""A real S3 server on this machine, behind a proxy that counts requests and injects faults."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tests.support import processes

WEED = processes.ROOT / ".venv/seaweedfs/bin/weed"
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
KEY, SECRET = "made-up-key", "made-up-secret"


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in bound]


def options(port):
    quick = {"read_timeout": 2, "retries": {"max_attempts": 1}}
    place = {"endpoint_url": f"http://127.0.0.1:{port}", "client_kwargs": {"region_name": "here"}}
    return place | {"key": KEY, "secret": SECRET, "config_kwargs": quick}


def file_system(port):
    import s3fs

    patient = options(port) | {"config_kwargs": {}}
    return s3fs.S3FileSystem(**patient, use_listings_cache=False)


@contextlib.contextmanager
def seaweedfs():
    """Yields its port. It has one bucket, "bucket"."""
    names = [f"-{one}.port{kind}" for one in ("s3", "master", "volume", "filer") for kind in _KINDS]
    ports = _free_ports(len(names))
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        user = {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
        user["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [WEED, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=256"]
        command += ["-volume.minFreeSpace=0", "-master.raftHashicorp", "-master.electionTimeout=1s"]
        command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            _wait_for(ports[0], server, Path(log.name))
            yield ports[0]
        finally:
            server.kill()
            server.wait()


_KINDS = ("", ".grpc")


def _wait_for(port, server, log):
    deadline = time.monotonic() + 120
    while True:
        assert server.poll() is None and time.monotonic() < deadline, log.read_text()
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            file_system(port).mkdir("bucket")
            file_system(port).pipe_file("bucket/ready", bytes(10_000))
            return
        time.sleep(0.2)


class Request(NamedTuple):
    method: str
    path: str
    sent: int
    received: int


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        bucket, path = self.server.bucket, unquote(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = bucket.fault(self.command, path)
        if fault == "503":
            return self.answer(503, [], b"<Error><Code>SlowDown</Code></Error>")
        if fault == "403":
            return self.answer(403, [], _DENIED)
        if fault == "timeout":
            self.close_connection = True
            return time.sleep(2.5)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", bucket.port)) as server:
            server.request(self.command, self.path, body, dict(self.headers))
            response = server.getresponse()
            data = response.read()
        if fault == "403 if absent" and response.status == 404:  # as S3 does, unless one may list
            return self.answer(403, [], _DENIED)
        stored = len(body) * (response.status == 200)
        bucket.requests.append(Request(self.command, path, stored, len(data)))
        if fault == "lost reply":
            self.close_connection = True
            return None
        return self.answer(response.status, response.getheaders(), data)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward

    def answer(self, status, headers, data):
        self.send_response_only(status)
        own = {name.title(): value for name, value in headers if name != "Transfer-Encoding"}
        for name, value in ({"Content-Length": len(data)} | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def log_message(self, *arguments):
        pass


class Bucket:
    """A folder of its own on the server. `fault` is asked what is to befall each request."""

    def __init__(self, port):
        self.port, self.requests, self.fault = port, [], lambda method, path: None
        self.folder, self.direct = f"bucket/{os.urandom(4).hex()}", file_system(port)
        self._proxy = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._proxy.bucket, self._proxy.handle_error = self, lambda *_: None
        threading.Thread(target=self._proxy.serve_forever, args=(0.01,), daemon=True).start()
        self.options, self.url = options(self._proxy.server_port), f"s3://{self.folder}/run.tar"
        # For a process that has nothing but the URL.
        self.environment = {
            "AWS_ENDPOINT_URL": self.options["endpoint_url"],
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "here",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def open(self, mode="r", group=None, **more):
        import trajstore

        return trajstore.Trajectory(self.url, mode, group, storage_options=self.options, **more)

    def objects(self):
        """Their sizes, by name."""
        found = self.direct.find(self.folder, detail=True)
        return {name[len(self.folder) + 1 :]: one["size"] for name, one in found.items()}

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()
