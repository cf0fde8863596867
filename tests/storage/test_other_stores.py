"""A real FTP server, which writes in place and whose listings are cached; and the Hub."""

import signal

import numpy as np
import pytest

import trajstore
from tests.support import arrays, hub, plain_runs, processes, stores
from trajstore import errors

FRAMES = arrays.drifting(12, shapes={"a": (30, 50)})


@pytest.fixture
def ftp(tmp_path):
    with stores.ftp_server(tmp_path) as address:
        yield f"{address}/run.tar"


def test_refresh_sees_through_cached_listings(ftp, path):
    with (
        trajstore.Trajectory(path, "w", segmented=True) as writer,
        trajstore.Trajectory(ftp) as run,
    ):
        for count, frame in enumerate(FRAMES, 1):
            writer.append(frame), writer.flush()
            run.refresh()
            assert len(run) == count
            arrays.assert_same_frame(run[-1], frame)


KILLED_IN_AN_UPLOAD = """
    import os, sys, numpy as np, trajstore
    from fsspec.implementations.ftp import FTPFileSystem as Ftp
    whole = Ftp.pipe_file

    def half(system, path, data, **options):
        whole(system, path, data[: len(data) // 2], **options)
        os.kill(os.getpid(), 9)

    with trajstore.Trajectory(sys.argv[1], "w") as run:
        run.append({"w": np.zeros(3)}), run.flush()
        Ftp.pipe_file = half
        run.append({"w": np.random.default_rng(0).random(50_000)})
"""


def test_an_upload_that_a_kill_cuts_short_is_never_seen_and_is_collected(ftp, path):
    done = processes.script(KILLED_IN_AN_UPLOAD, ftp, check=False)
    assert done.returncode == -signal.SIGKILL and list(path.parent.rglob("*upload*"))
    assert len(trajstore.Trajectory(ftp)) == 1 and trajstore.verify(ftp).ok
    with trajstore.Trajectory(ftp, "a") as run:
        run.append({"w": np.ones(3)})
    arrays.assert_holds(ftp, [{"w": np.zeros(3)}, {"w": np.ones(3)}])
    assert not list(path.parent.rglob("*upload*"))


def test_a_run_resumes_over_ftp_and_old_states_leave_no_folders(ftp, path):
    plain_runs.train(ftp, 2)
    plain_runs.assert_resumes(ftp, 2, 4)
    assert len(list(path.parent.glob("*.state-*"))) == 2  # the file, and its segments


def test_a_history_is_read_from_the_hub_and_never_written_there(path, tmp_path):
    arrays.write(path, FRAMES)
    arrays.write(tmp_path / "live.tar", FRAMES[:3], segmented=True)
    files = (one for one in tmp_path.rglob("*") if one.is_file())
    with hub.serving() as served:
        served.branches["main"] = {
            str(one.relative_to(tmp_path)): one.read_bytes() for one in files
        }
        options = {"storage_options": {"endpoint": served.url, "token": False}}
        for name, count in (("run.tar", 12), ("live.tar", 3)):
            with trajstore.Trajectory(url := f"hf://{hub.REPOSITORY}/{name}", **options) as run:
                assert run.series("a").tolist() == [one["a"].tolist() for one in FRAMES[:count]]
            assert trajstore.verify(url, **options).ok
        with pytest.raises(errors.MissingFileError, match=r"other\.tar"):
            trajstore.Trajectory(f"hf://{hub.REPOSITORY}/other.tar", **options)
        served.requests.clear()
        for write in (
            lambda: trajstore.Trajectory(url, "a", **options),
            lambda: trajstore.Recorder(url, {"w": np.ones(3)}, **options).__enter__(),
            lambda: trajstore.convert(path, url, force=True, **options),
        ):
            with pytest.raises(errors.UsageError, match="hf upload"):
                write()
        assert not served.requests
