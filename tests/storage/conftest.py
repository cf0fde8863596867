"""A real HTTP server and a real S3 server, both on this machine."""

import contextlib
import threading
from dataclasses import dataclass, field

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

import trajstore


@dataclass
class Store:
    base: str = ""
    put: object = None
    options: dict = field(default_factory=dict)
    sent: list = field(default_factory=list)  # the size of each answer
    failures: list = field(default_factory=list)  # statuses to answer with first
    ranges: bool = True

    def open(self, name="run.tar", **options):
        return trajstore.Trajectory(self.base + name, storage_options=self.options, **options)


@contextlib.contextmanager
def serving(store, application):
    @Request.application
    def counted(request):
        if store.failures:
            return Response(status=store.failures.pop())
        response = Response.from_app(application, request.environ, buffered=True)
        store.sent.append(0 if request.method == "HEAD" else len(response.get_data()))
        return response

    server = make_server("127.0.0.1", 0, counted, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()
    server.server_close()


@pytest.fixture
def http():
    store, files = Store(), {}

    @Request.application
    def application(request):
        if (data := files.get(request.path[1:])) is None:
            return Response(status=404)
        return Response(data).make_conditional(request, store.ranges, len(data))

    with serving(store, application) as address:
        store.base, store.put = f"{address}/", files.__setitem__
        yield store


@pytest.fixture
def s3(monkeypatch):
    import boto3
    from moto.server import create_backend_app

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    store = Store("s3://bucket/")
    with serving(store, create_backend_app("s3")) as address:
        keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
        client = boto3.client("s3", "us-east-1", endpoint_url=address, **keys)
        client.create_bucket(Bucket="bucket")
        store.put = lambda name, data: client.put_object(Bucket="bucket", Key=name, Body=data)
        for old in client.list_objects(Bucket="bucket").get("Contents", ()):  # another test's
            client.delete_object(Bucket="bucket", Key=old["Key"])
        store.options = {"endpoint_url": address, "key": "key", "secret": "secret"}
        yield store
