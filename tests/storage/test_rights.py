"""Reading a bucket that one may not list, as most public ones."""

import pytest

import trajstore
from tests.support import arrays, plain_runs, processes
from trajstore import errors
from trajstore._storage.location import Location
from trajstore._trainers import resume_points

pytestmark = pytest.mark.xdist_group("s3")
FRAMES = arrays.drifting(4, shapes={"a": (30, 50)})


def get_only(method, path):
    return "403" if "list-type" in path or method not in ("GET", "HEAD") else "403 if absent"


def append(bucket, frames, **options):
    fault, bucket.fault = bucket.fault, lambda method, path: None
    with bucket.open("a", **options) as run:
        for frame in frames:
            run.append(frame), run.flush()
    bucket.fault = fault


@pytest.mark.parametrize("start", ["uploaded", "in segments", "in stretches"])
def test_the_right_to_get_is_enough_to_see_every_frame(bucket, path, start, tmp_path):
    if start == "uploaded":
        arrays.write(path, FRAMES[:1])
        bucket.direct.pipe_file(bucket.url, path.read_bytes())
    else:
        append(bucket, FRAMES[:1], **{"max_size": "9MB"} if start == "in stretches" else {})
    bucket.fault = get_only
    with bucket.open() as early:
        assert len(early) == 1
        append(bucket, FRAMES[1:])
        early.refresh()
        for run in (early, bucket.open()):
            assert run.series("a").tolist() == [frame["a"].tolist() for frame in FRAMES]
    report = trajstore.verify(bucket.url, storage_options=bucket.options)
    assert report.ok and report.frames == 4 and "may not be listed" in report.notes[-1]
    for command in ("info", "log", "stats", "doctor", "compare"):
        processes.python("-m", "trajstore", command, bucket.url, **bucket.environment)
    for name, copy in (("converted", trajstore.convert), ("recovered", trajstore.recover)):
        copy(bucket.url, tmp_path / f"{name}.tar", storage_options=bucket.options)
        arrays.assert_holds(tmp_path / f"{name}.tar", FRAMES)


@pytest.mark.parametrize("why", ["one segment is private", "the credentials have run out"])
def test_a_real_refusal_is_not_taken_for_the_end(bucket, why):
    append(bucket, FRAMES[:1])
    with bucket.open() as run:
        append(bucket, FRAMES[1:])
        is_private = why == "one segment is private"
        bucket.fault = lambda method, path: (
            not is_private or ("/00000000" in path and "list-type" not in path)
        ) and "403"  # fmt: skip
        with pytest.raises(errors.StorageError, match="credentials"):
            run.refresh()


def test_states_that_cannot_be_found_are_not_called_absent(bucket):
    plain_runs.train(bucket.url, 2, storage_options=bucket.options)
    bucket.fault = get_only
    with pytest.raises(errors.NotFoundError, match="found by listing"):
        bucket.open().restore(plain_runs.parts(), state=True)
    with (
        resume_points.opened(Location.of(bucket.url, bucket.options), None) as history,
        pytest.raises(errors.StorageError, match=r"cannot resume.*found by listing"),
    ):
        resume_points.latest(history)
