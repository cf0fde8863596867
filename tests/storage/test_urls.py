"""Reading from a real S3 server and a real HTTP server, both on this machine."""

import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes, training
from trajstore import errors
from trajstore._cli import main
from trajstore._storage import connections
from trajstore._storage.location import Location, join

FRAMES = arrays.drifting(10, shapes={"a": (300, 500), "b": (600, 500), "bias": (9,)})


@pytest.fixture(params=["http", pytest.param("s3", marks=pytest.mark.full)])
def store(request, path):
    found = request.getfixturevalue(request.param)
    arrays.write(path, FRAMES, keyframe_interval=4)
    found.put("run.tar", path.read_bytes())
    found.sent.clear()
    return found


def test_opening_takes_four_requests_and_a_tensor_only_its_records(store, path):
    run = store.open()
    assert len(run) == 10 and len(store.sent) <= 4 and sum(store.sent) < 140_000
    store.sent.clear()
    arrays.assert_same_bits(run[6]["a"], FRAMES[6]["a"])
    local = trajstore.Trajectory(path)
    places = [local[i]._stored.reader.place(0) for i in (4, 5, 6)]
    own = sum(
        place.table.length + place.chunks[0].length + place.chunks[1].length for place in places
    )
    assert own <= sum(store.sent) < own + 300 and len(store.sent) <= 7  # with the schema
    store.sent.clear()
    arrays.assert_same_frame(run[0], FRAMES[0])
    assert len(store.sent) == 2  # its table, and all its values
    for frame, expected in zip(pickle.loads(pickle.dumps(run)), FRAMES, strict=True):
        arrays.assert_same_frame(frame, expected)
    np.testing.assert_equal(run.stats()["norm"], local.stats()["norm"])


def test_refresh_and_a_missing_object(store, path):
    run = store.open()
    with trajstore.Trajectory(path, "a") as writer:
        writer.append(FRAMES[0], "more")
        len(writer)
        store.put("run.tar", path.read_bytes())  # neither flushed nor closed
    run.refresh()
    arrays.assert_same_frame(run.at("more"), FRAMES[0])
    with pytest.raises(errors.MissingFileError, match=f"{store.base}none.tar"):
        store.open("none.tar")


def test_reader_goes_on_in_a_forked_child(http, path):
    arrays.write(path, FRAMES[:3])
    http.put("run.tar", path.read_bytes())
    code = """
        import os, signal, sys, trajstore
        run, expected = trajstore.Trajectory(sys.argv[1]), trajstore.Trajectory(sys.argv[2])
        if not (child := os.fork()):
            signal.alarm(20)  # or it would wait forever for the parent's event loop
            os._exit(run[2]["a"].tobytes() != expected[2]["a"].tobytes())
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status != -signal.SIGALRM, "the child hung"
        assert status == 0 and run[1]["b"].tobytes() == expected[1]["b"].tobytes()
    """
    processes.script(code, f"{http.base}run.tar", path)


def test_long_history_opens_in_four_requests(http, path):
    with trajstore.Trajectory(path, "w") as run:
        for i in range(1500):
            run.append({"n": i}, metrics={"loss": 1 / (i + 1)})
    http.put("run.tar", path.read_bytes())
    assert http.open()[-1]["n"] == 1499 and len(http.sent) <= 5  # and the schema


def test_passing_failures_are_retried_and_lasting_ones_named(http, path, monkeypatch):
    monkeypatch.setattr(connections, "RETRY_SECONDS", (0, 0, 0))
    arrays.write(path, FRAMES[:2])
    http.put("run.tar", path.read_bytes())
    http.failures += [503, 503, 429]
    run = http.open("run.tar?signature=hush")
    http.failures += [500, 502]
    arrays.assert_same_frame(run[0], FRAMES[0])
    for failures, message in (([503] * 4, "503.* after 4 tries"), ([403], "403.* credentials")):
        http.failures += failures
        with pytest.raises(errors.StorageError, match=f"{http.base}run.tar: .*{message}") as raised:
            run[1]["b"]
        assert "hush" not in str(raised.value) and not http.failures
    http.ranges = False
    with pytest.raises(errors.StorageError, match="does not serve byte ranges"):
        http.open()


def test_damage_and_old_layouts_name_the_url(http, path):
    arrays.write(path, FRAMES[:2], parity=False)
    data = bytearray(path.read_bytes())
    data[9000] ^= 1
    http.put("run.tar", bytes(data))
    with pytest.raises(errors.DamageError, match=f"{http.base}run.tar: frame '0'"):
        http.open()[0]["a"]
    assert not trajstore.verify(f"{http.base}run.tar").ok
    http.put("old.zip", (processes.ROOT / "tests/legacy/dense.zip").read_bytes())
    with pytest.raises(errors.FormatError, match="Download it"):
        http.open("old.zip")


def test_damage_is_mended_at_a_url_too(http, path):
    arrays.write(path, FRAMES)
    data = bytearray(path.read_bytes())
    data[900_000:904_096] = bytes(4096)
    http.put("run.tar", bytes(data))
    with pytest.warns(errors.TrajstoreWarning, match="mended"):
        arrays.assert_holds(f"{http.base}run.tar", FRAMES)


def test_models_and_commands_from_a_url(http, path, keras, tmp_path):
    seen = training.fit(training.small_model(keras), trajstore.Logger(path, group="fold"))
    http.put("run.tar", path.read_bytes())
    arrays.assert_same_list(http.open().load("2").get_weights(), seen[1])
    url = f"{http.base}run.tar"
    assert main(["diff", f"{url}::fold@2", f"{path}@2", "--exit-code"]) == 0
    assert main(["info", url]) == main(["convert", url, str(tmp_path / "copy.tar")]) == 0


@pytest.mark.full
def test_dataset_from_a_url(s3):
    for file in (processes.ROOT / "tests/golden/dataset-1").iterdir():
        s3.put(f"data/{file.name}", file.read_bytes())
    dataset = trajstore.load_dataset(f"{s3.base}data", storage_options=s3.options)
    assert [int(number) for number, _ in dataset] == [0, 1, 2]


def test_nothing_writes_to_a_url(http, path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    arrays.write(path, [{"n": 1}])
    url = f"{http.base}out.npz"
    for write in (
        *(lambda mode=mode: trajstore.Trajectory(url, mode) for mode in "awx"),
        lambda: trajstore.Trajectory(Path(url), "w"),
        lambda: trajstore.Logger(url),
        lambda: trajstore.convert(path, url),
        lambda: trajstore.export(trajstore.Trajectory(path)[0], url),
        lambda: trajstore.save_dataset(None, url),
    ):
        with pytest.raises(errors.UsageError, match=r"read-only.*local.*upload"):
            write()
    assert not http.sent and list(tmp_path.iterdir()) == [path]


def test_object_replaced_by_one_of_the_same_size(http, path):
    for value in (1, 2):
        arrays.write(path, [{"w": FRAMES[1]["b"], "n": value}, {"n": value}])
        http.put("run.tar", path.read_bytes())
        if value == 1:
            run = http.open()
    run.refresh()
    assert run[1]["n"] == 2
    arrays.write(path, FRAMES)
    http.put("run.tar", path.read_bytes())
    with pytest.raises(errors.StorageError, match="it was replaced"):
        run[0]["w"]


def test_threads_on_a_file_system_with_one_cursor(path, tmp_path):
    arrays.write(path, FRAMES, keyframe_interval=1)
    with tarfile.open(tmp_path / "outer.tar", "w") as outer:
        outer.add(path, "inner.tar")
    run = trajstore.Trajectory(f"tar://inner.tar::{tmp_path}/outer.tar")
    for _ in range(10):
        found = run.map(lambda frame: frame["a"], executor="threads")
        arrays.assert_same_list(found, [frame["a"] for frame in FRAMES])


def test_secrets_are_hidden_and_names_joined_in_place():
    for typed in ("TOKEN@h:1/a@b", "user:pa/ss@h:1/a@b", "h:1/a@b?key=x@y"):
        assert str(Location.of(f"ftp://{typed}")) == "ftp://h:1/a@b"
    for folder, joined in (
        ("http://[::1]:8/data/?sig=x", "http://[::1]:8/data/f?sig=x"),
        ("simplecache::zip://data::/x.zip", "simplecache::zip://data/f::/x.zip"),
    ):
        assert join(folder, "f") == joined


def test_no_command_prints_a_password_or_a_signature(http, path, capsys):
    arrays.write(path, FRAMES[:2])
    damaged = bytearray(path.read_bytes())
    damaged[5000:50_000] = bytes(45_000)
    http.put("run.tar", path.read_bytes()), http.put("damaged.tar", bytes(damaged))
    out, report = str(path.with_name("out.tar")), path.with_name("report.html")
    for name in ("run.tar", "damaged.tar", "missing.tar"):
        url = http.base.replace("://", "://me:SECRET@") + f"{name}?X-Amz-Signature=SECRET"
        reports = ("info", "verify", "log", "stats", "diff", "doctor", "compare")
        commands = [[command, url, *more] for command in reports for more in ([], ["--json"])]
        commands += [["compare", url, str(path)], ["info", f"{url}::group"], ["log", f"{url}@5"]]
        commands += [[tool, url, out, "--force"] for tool in ("convert", "recover")]
        commands += [["view", url, str(path), "--html", str(report), "--force"]]
        for command in commands:
            main(command)
        with pytest.raises(SystemExit):
            main(["info", url, url])
        printed = "".join(capsys.readouterr())
        assert f"{http.base}{name}" in printed and "SECRET" not in printed + report.read_text()


@pytest.mark.parametrize("absent", [403, 404, 200])
def test_a_web_server_shows_what_was_added_to_an_uploaded_archive(path, absent):
    from werkzeug import Request, Response

    from tests.storage.conftest import Store, serving

    @Request.application
    def application(request):
        if not (file := path.parent / request.path[1:]).is_file():
            return Response("<html>Nothing here</html>", absent)
        return Response(data := file.read_bytes()).make_conditional(request, True, len(data))

    frames = arrays.drifting(3, shapes={"a": (3, 5)})
    arrays.write(path, frames[:1])
    with serving(Store(), application) as address:
        run = trajstore.Trajectory(f"{address}/{path.name}")
        assert len(run) == 1
        if absent != 200:
            with trajstore.Trajectory(path, "a", segmented=True) as writer:
                writer.append(frames[1]), writer.append(frames[2])
            run.refresh()
            assert len(run) == 3
            arrays.assert_holds(f"{address}/{path.name}", frames)
