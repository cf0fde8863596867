"""`convert` picks frames, and adds a run to another archive."""

import pytest

import trajstore
from tests.support import plain_runs
from tests.support.tuning import bits, pretrained, stored_bits, tuned, write
from trajstore._cli import main
from trajstore._tools import copying
from trajstore.errors import ExistingFileError, NotFoundError, UsageError

FRAMES = tuned(pretrained(), 5)


def test_only_the_named_frames_are_copied(path):
    out = path.with_name("out.tar")
    write(write(path, FRAMES, group="a"), FRAMES[:2], "a", "b")
    report = trajstore.convert(path, out, frames=["3", 2])
    assert stored_bits(out) == bits(FRAMES[2:4]) and report.left_out["b"] == ["0", "1"]
    assert main(["convert", str(path), str(out), "--force", "--frames", "b@0,#-1"]) == 0
    assert stored_bits(out) == bits(FRAMES[:2])
    trajstore.convert(path, out, groups="a", frames="1", last=1, force=True)
    assert trajstore.Trajectory(out).frames == ["1", "4"]
    for frames, kind in (("9", NotFoundError), ([], UsageError)):
        with pytest.raises(kind):
            trajstore.convert(path, out, frames=frames, force=True)


def test_added_run_keeps_its_notes_and_shares_tensors(path):
    both = path.with_name("all.tar")
    for name in "ab":
        with trajstore.Trajectory(write(path, FRAMES), "a") as run:
            run.update_metadata({"rate": name})
            run.attach("notes", name.encode())
            run.tag("best", 1)
        assert main(["convert", str(path), f"{both}::{name}"]) == 0
    assert both.stat().st_size < 1.2 * path.stat().st_size and trajstore.verify(both).ok
    for name in "ab":
        with trajstore.Trajectory(both, group=name) as run:
            assert bits(run) == bits(FRAMES) and list(run.groups) == ["a", "b"]
            assert (run.metadata, run["best"].label) == ({"rate": name}, "1")
            assert dict(run.attachments) == {"notes": b"a", "b/notes": b"b"}
    with pytest.raises(ExistingFileError, match="has a group 'a'"):
        trajstore.convert(path, f"{both}::a")
    trajstore.convert(path, f"{both}::a", frames=0, force=True)
    assert stored_bits(both, "a") == bits(FRAMES[:1])
    with trajstore.Trajectory(both, group="a.earlier-1") as run:
        assert (len(run), run.metadata) == (5, {"rate": "a"})


def test_group_that_was_cut_short_is_not_there(path, monkeypatch):
    both = write(path.with_name("all.tar"), FRAMES[:1], group="first")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(copying, "copy_notes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trajstore.convert(write(path, FRAMES), f"{both}::new")
    assert list(trajstore.Trajectory(both).groups) == ["first"]


def test_added_run_resumes(path, new_process):
    both, unbroken = path.with_name("all.tar"), path.with_name("unbroken.tar")
    for archive, steps in ((path, 2), (unbroken, 4)):
        new_process()
        plain_runs.train(archive, steps, plain_runs.parts(0, 20))
    trajstore.convert(path, f"{both}::run")
    new_process()
    plain_runs.train(both, 4, plain_runs.parts(0, 20), group="run")
    assert stored_bits(both, "run") == stored_bits(unbroken)
    assert list(trajstore.Trajectory(both).groups) == ["run"]
