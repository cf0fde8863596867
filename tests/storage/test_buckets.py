"""Writing to a real S3 server, through a proxy that injects faults."""

import itertools
import random
import signal
import subprocess
import sys
import textwrap
import time
from unittest import mock

import numpy as np
import pytest

import trajstore
from tests.support import arrays, plain_runs, processes, training
from trajstore import errors
from trajstore._storage import connections, leases, segment_writer
from trajstore._storage.location import Location

pytestmark = pytest.mark.xdist_group("s3")
FRAMES = arrays.drifting(8, shapes={"a": (300, 500), "bias": (9,)})


def write(bucket, frames, mode="w", **options):
    with bucket.open(mode, **options) as run:
        for frame in frames:
            run.append(frame)
            run.flush()


def assert_holds(bucket, frames):
    with bucket.open() as run:
        assert len(run) == len(frames)
        for found, expected in zip(run, frames, strict=True):
            arrays.assert_same_frame(found, expected)


def uploads(bucket):
    """Of frames, not of the lease or the hint."""
    puts = (one for one in bucket.requests if one.method == "PUT" and one.sent)
    return [one for one in puts if not one.path.endswith(("/writer", "/newest"))]


def test_a_reader_follows_each_flush_and_no_byte_goes_up_twice(bucket, path):
    with bucket.open("w") as run, bucket.open() as reader:
        for count, frame in enumerate(FRAMES, 1):
            run.append(frame)
            run.flush()
            reader.refresh()
            assert len(reader) == count
            arrays.assert_same_frame(reader[-1], frame)
    arrays.write(path, FRAMES)
    stored = sum(bucket.objects().values())
    assert sum(one.sent for one in uploads(bucket)) <= stored < 1.03 * path.stat().st_size


def test_frames_arrive_without_a_flush(bucket):
    with bucket.open("w") as run, bucket.open() as reader:
        run.append(FRAMES[0])
        code = "import sys, trajstore; print(len(trajstore.Trajectory(sys.argv[1])))"
        len(run)
        assert processes.script(code, bucket.url, **bucket.environment).stdout == "1\n"
        reader.refresh()
        assert reader.frames == ["0"]


def test_opening_takes_as_many_requests_however_many_frames(bucket):
    counts = []
    for more in (3, 150):
        write(bucket, [{"n": np.arange(5000) * n} for n in range(more)], "a")
        bucket.requests.clear()
        assert len(bucket.open()) in (3, 153)
        counts.append(len(bucket.requests))
        assert not [one for one in bucket.requests if "list-type" in one.path]
    assert counts[1] <= counts[0] + 1 <= 12


@pytest.mark.parametrize("fault", ["503", "timeout", "lost reply"])
def test_faults_lose_nothing_and_double_nothing(bucket, fault, monkeypatch):
    monkeypatch.setattr(connections, "RETRY_SECONDS", (0,) * 6)
    monkeypatch.setattr(segment_writer, "PART_BYTES", 150_000)
    draws, hit = random.Random(0), set()

    def befall(method, path):
        is_first_put = method == "PUT" and "/0000" in path and path not in hit
        if fault == "timeout":  # each takes seconds
            is_first_put = is_first_put and len(hit) < 2
        elif draws.random() < 0.1:
            return fault
        return is_first_put and (hit.add(path) or fault)

    bucket.fault = befall
    write(bucket, FRAMES[:4])
    assert_holds(bucket, FRAMES[:4])
    assert hit and trajstore.verify(bucket.url, storage_options=bucket.options).ok
    named = {one.path for one in uploads(bucket)}
    assert len([name for name in bucket.objects() if "newest" not in name]) == len(named)


def test_an_outage_is_raised_and_its_frames_go_up_afterwards(bucket, monkeypatch):
    monkeypatch.setattr(connections, "RETRY_SECONDS", ())
    with bucket.open("w") as run:
        run.append(FRAMES[0])
        run.flush()
        bucket.fault = lambda method, path: method == "PUT" and "/0000" in path and "lost reply"
        bucket.fault = lambda method, path, lose=bucket.fault: lose(method, path) or "503"
        with pytest.raises(errors.StorageError, match=r"run\.tar"):
            run.append(FRAMES[1])
            run.flush()
        bucket.fault = lambda method, path: None
        run.append(FRAMES[2])
    assert_holds(bucket, FRAMES[:3])


KILLED = """
    import os, sys, numpy as np, trajstore
    from trajstore._storage import leases, objects
    leases.BEAT_SECONDS, leases._machine = 0.2, lambda: None  # as if each were another machine
    left, put = [int(sys.argv[2])], objects.InBucket._put

    def counted(store, name, *arguments, **options):
        put(store, name, *arguments, **options)
        left[0] -= "writer" not in name
        left[0] or os.kill(os.getpid(), 9)

    objects.InBucket._put = counted
    np.random.seed(0)
    source = {"w": np.zeros(3000), "velocity": trajstore.State(np.zeros(3000))}
    with trajstore.Recorder(sys.argv[1], source, resume=True) as recorder:
        for _ in recorder.range(6 if left[0] > 0 else 7):
            source["velocity"].value += np.random.normal(size=3000)
            source["w"] += source["velocity"].value
            recorder.log()
"""


def test_a_killed_writer_goes_on_from_the_url_alone(bucket, path):
    processes.script(KILLED, path, -1)
    for puts in itertools.count(2, 2):
        done = processes.script(KILLED, bucket.url, puts, check=False, **bucket.environment)
        odd = [line for line in done.stderr.splitlines() if " is restored" not in line]
        assert done.returncode in (0, -signal.SIGKILL) and not odd, done.stderr
        if not done.returncode:
            break
    assert puts > 8
    processes.script(KILLED, bucket.url, -1, **bucket.environment)
    assert_holds(bucket, list(map(dict, trajstore.Trajectory(path))))
    assert len({name.split("/")[0] for name in bucket.objects()}) == 4  # with one state


def test_a_second_writer_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.3)
    code = "import sys, trajstore; trajstore.Trajectory(sys.argv[1], sys.argv[2])"
    with bucket.open("w") as run:
        run.append(FRAMES[0])
        for mode in "aw":
            done = processes.script(code, bucket.url, mode, check=False, **bucket.environment)
            assert "LockedError" in done.stderr
    assert_holds(bucket, FRAMES[:1])


def test_a_writer_that_was_taken_for_dead_overwrites_nothing(bucket, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 1000)
    code = """
        import sys, trajstore
        from trajstore._storage import leases
        leases.BEAT_SECONDS = 0.1
        with trajstore.Trajectory(sys.argv[1], "a") as run:
            run.append({"n": 2})
    """
    stalled = bucket.open("w")
    stalled.append({"n": 1})
    stalled.flush()
    processes.script(code, bucket.url, **bucket.environment)
    with pytest.raises(errors.LockedError, match="taken this archive over"), stalled:
        stalled.append({"n": 3})
    assert bucket.open().series("n").tolist() == [1, 2]


def test_the_store_itself_refuses_a_name_that_is_taken(bucket, monkeypatch):
    from trajstore._storage import objects

    store = objects.at(Location.of(bucket.url, bucket.options))
    assert store.create("", b"first")
    answers = iter([None, b"first"])  # as if both had looked at the same moment
    monkeypatch.setattr(store, "_get", lambda suffix: next(answers))
    assert not store.create("", b"second")
    assert bucket.direct.cat_file(bucket.url) == b"first"


def test_an_uploaded_archive_is_the_first_segment(bucket, path):
    arrays.write(path, FRAMES[:3])
    bucket.direct.pipe_file(bucket.url, path.read_bytes())
    reader = bucket.open()
    write(bucket, FRAMES[3:5], "a")
    assert bucket.direct.cat_file(bucket.url) == path.read_bytes()
    assert sum(one.sent for one in uploads(bucket)) < path.stat().st_size
    reader.refresh()
    assert len(reader) == 5
    assert_holds(bucket, FRAMES[:5])


def test_listings_are_paged(bucket):
    from trajstore._storage import files

    names = {f"{bucket.url}.state-{n:04d}": b"." for n in range(1050)}
    bucket.direct.pipe(names)
    found = files.starting_with(Location.of(bucket.url, bucket.options), ".state-")
    assert [one.address for one in found] == list(names)
    assert any("continuation" in one.path for one in bucket.requests)


def test_import_convert_and_recover_write_to_a_bucket(bucket, tmp_path):
    def command(*arguments, **options):
        return processes.python("-m", "trajstore", *arguments, **bucket.environment, **options)

    for number, frame in enumerate(FRAMES[:3]):
        np.savez(tmp_path / f"epoch-{number}.npz", **frame)
    command("import", tmp_path, bucket.url)
    assert_holds(bucket, FRAMES[:3])
    source, bucket.url = bucket.url, bucket.url.replace("run", "copy")
    trajstore.convert(source, bucket.url, last=2, storage_options=bucket.options)
    assert_holds(bucket, FRAMES[1:3])
    assert "--force" in command("recover", source, bucket.url, check=False).stderr
    command("recover", source, bucket.url, "--force")
    assert_holds(bucket, FRAMES[:3])
    options = {"max_size": "900kB", "force": True, "storage_options": bucket.options}
    assert trajstore.convert(source, bucket.url, **options).tolerance == bucket.open()[0].tolerance
    assert len([one for one in bucket.objects() if one[0] == "c" and "newest" in one]) == 1
    assert not [name for name in bucket.objects() if "unfinished" in name]


def test_keras_resumes_from_a_bucket(bucket, keras, path):
    def fit(name, *more, **options):
        keras.utils.set_random_seed(0)
        model = training.small_model(keras)
        logger = trajstore.Logger(name, resume=True, **options)
        try:
            training.fit(model, *more, logger, epochs=4)
        finally:
            logger.close()

    fit(path)
    with pytest.raises(ValueError, match="boom"):
        stop = training.raising(keras, ValueError("boom"), 2)
        fit(bucket.url, stop, storage_options=bucket.options)
    fit(bucket.url, storage_options=bucket.options)
    for found, expected in zip(bucket.open(), trajstore.Trajectory(path), strict=True):
        arrays.assert_same_list(list(found.values()), list(expected.values()))


def test_a_missing_bucket_and_wrong_credentials_are_named(bucket):
    with pytest.raises(errors.StorageError, match=r"run\.tar.*credentials"):
        trajstore.Trajectory(bucket.url, "w", storage_options=bucket.options | {"secret": "no"})


def test_a_script_that_does_not_close_ends_with_its_frames_stored(bucket):
    code = """
        import faulthandler, sys, trajstore
        faulthandler.dump_traceback_later(40, exit=True)
        run = trajstore.Trajectory(sys.argv[1], "a")
        run.append({"n": 1})
    """
    subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), bucket.url],
        env=processes.environment() | bucket.environment,
        check=True,
    )
    assert len(bucket.open()) == 1


def test_an_outage_while_the_state_is_read_is_an_error_and_deletes_nothing(bucket, monkeypatch):
    monkeypatch.setattr(connections, "RETRY_SECONDS", (0.01,))
    options = {"storage_options": bucket.options}
    plain_runs.train(bucket.url, 3, **options)
    before = bucket.objects()
    for part in (".state-", "/newest", "/000000001"):  # its start, and what follows
        bucket.fault = lambda method, path, part=part: (
            "503" if method == "GET" and ".state-" in path and part in path else None
        )
        with pytest.raises(errors.StorageError, match="Gave up"):
            plain_runs.train(bucket.url, 5, **options)
        assert bucket.objects() == before
    bucket.fault = lambda method, path: None
    plain_runs.assert_resumes(bucket.url, 3, 5, **options)


def test_states_follow_an_archive_that_is_renamed_copied_or_replaced(bucket):
    def states():
        return sorted(
            name.partition(".state-")[0]
            for name in bucket.objects()
            if "/" not in name and ".state-" in name
        )

    options, old = {"storage_options": bucket.options}, bucket.url.replace("run.tar", "old.tar")
    plain_runs.train(bucket.url, 2, **options)
    for name in (name for name in bucket.objects() if ".state-" not in name):
        moved = name.replace("run.tar", "old.tar")
        bucket.direct.mv(f"{bucket.folder}/{name}", f"{bucket.folder}/{moved}")
    plain_runs.train(bucket.url, 1, **options)
    plain_runs.assert_resumes(old, 2, 3, **options)
    trajstore.convert(old, bucket.url, force=True, **options)
    plain_runs.assert_resumes(bucket.url, 3, 4, **options)
    assert states() == ["old.tar", "run.tar"]
    bucket.open("w").close()
    assert not [name for name in bucket.objects() if name.startswith("run.tar.state-")]


@pytest.mark.parametrize("rate", [1e-6, 5e-5])
def test_a_follower_fetches_only_the_steps(bucket, rate):
    frames = arrays.post_training(6, rate=rate)
    model = {name: np.zeros_like(one) for name, one in frames[0].items()}
    with bucket.open("w") as writer, bucket.open("r") as run:
        following, source = run.follow(model, timeout=30), type(run._history.archive.source)
        for number, frame in enumerate(frames):
            writer.append(frame)
            writer.flush()
            with mock.patch.object(
                source, "fetch", autospec=True, side_effect=source.fetch
            ) as fetch:
                assert next(following).index == number
            arrays.assert_same_frame(model, frame)
        fetched = sum(length for call in fetch.call_args_list for _, length in call.args[1])
        assert 0 < fetched <= run._history.group.stored_bytes(run[-1]._stored.info)


def test_frames_that_wait_at_exit_reach_a_host_whose_name_is_looked_up(bucket):
    code = """
        import sys, aiohttp.connector, numpy as np, trajstore
        aiohttp.connector._DNSCacheTable.expired = lambda *_: True
        run = trajstore.Trajectory(sys.argv[1], "w", max_memory="64MB")
        run.append({"w": np.arange(3)})
        run.append({"w": np.random.default_rng(0).random(1 << 20)})
    """
    named = bucket.options["endpoint_url"].replace("127.0.0.1", "localhost")
    done = processes.script(code, bucket.url, **bucket.environment | {"AWS_ENDPOINT_URL": named})
    assert len(bucket.open()) == 2 and not done.stderr


def test_brackets_in_a_name_are_no_pattern(bucket):
    options, plain = {"storage_options": bucket.options}, bucket.url.replace("run.", "lr=0/run.")
    for url in (plain, odd := plain.replace("lr=0", "lr=[0.1]")):
        plain_runs.train(url, 3, **options)
    names = [
        [name for name in bucket.objects() if name.startswith(one)] for one in ("lr=0", "lr=[")
    ]
    assert len(names[0]) == len(names[1])
    (found,) = trajstore.compare(odd.replace("run.", "*."), **options)
    assert found.frames == 4


@pytest.mark.parametrize(("max_memory", "at_once"), [(None, 8), ("32MB", 3)])
def test_parts_go_up_several_at_once_within_the_memory(bucket, monkeypatch, max_memory, at_once):
    monkeypatch.setattr(segment_writer, "PART_BYTES", 1 << 20)
    running, counts, failures = [], [], [2]

    def slowly(method, path):
        if method == "PUT" and "/parts/" in path:
            running.append(path), counts.append(len(running))
            time.sleep(0.2), running.remove(path)
            return len(counts) in failures and "503"

    bucket.fault = slowly
    frames = [{"w": np.frombuffer(np.random.default_rng(0).bytes(12 << 20), np.uint8)}]
    write(bucket, frames, max_memory=max_memory)
    assert max(counts) == at_once
    assert_holds(bucket, frames)


def test_a_url_with_a_doubled_slash_is_refused_before_anything_is_written(bucket):
    with pytest.raises(errors.UsageError, match="two slashes"):
        plain_runs.train(bucket.url.replace("run.", "out//run."), 1, storage_options=bucket.options)
    assert not bucket.objects()
