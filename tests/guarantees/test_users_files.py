"""Commands replace only what they were asked to, keep it as private, and clear up after kills."""

import importlib
import itertools
import os
import shutil
import signal
import stat

import numpy as np
import pytest

import trajstore
from tests.support import arrays, plain_runs, training
from tests.support.plain_runs import contents, put_files, state_files, train
from trajstore._cli import main
from trajstore._storage import permissions, scratch
from trajstore.errors import ExistingFileError, FormatError, UsageError

pytestmark = pytest.mark.usefixtures("no_sync")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("tool", [trajstore.convert, trajstore.recover])
@pytest.mark.parametrize("ending", ["", "/"])
def test_a_folder_of_other_things_is_not_taken_for_an_archive(path, tool, ending):
    train(path, 1)
    project = path.with_name("project")
    own = put_files(project, "keras/layers.py", "keras/model.json", "train.py")
    with pytest.raises(ExistingFileError, match="folder of other things"):
        tool(path, f"{project}{ending}", force=True)
    with pytest.raises(FormatError, match="not an archive"):
        trajstore.Trajectory(f"{project}/", "w")
    assert contents(project) == own


@pytest.mark.full
def test_a_directory_archive_is_replaced_and_the_users_files_in_it_stay(path, keras):
    folder = path.with_name("old")
    with trajstore.Trajectory(f"{folder}/", "w") as run:
        run.update_metadata({"old": True})
        run.save(training.small_model(keras), "old frame")
    with trajstore.Trajectory(path, "w") as run:
        run.save(model := training.small_model(keras), "new frame")
    own = put_files(folder, "README.md", "keras/notes.txt", "trajstore/notes.txt")
    with pytest.raises(ExistingFileError, match="folder of other things"):
        trajstore.convert(path, folder, force=True)  # which asks for one file
    trajstore.convert(path, f"{folder}/", force=True)
    assert own.items() <= contents(folder).items()
    with trajstore.Trajectory(folder) as run:
        assert run.frames == ["new frame"] and not run.metadata
        np.testing.assert_equal(run.get_weights(), model.get_weights())


@pytest.mark.full
def test_a_saved_model_replaces_only_a_saved_model(path, keras):
    training.fit(training.small_model(keras), trajstore.Logger(path), epochs=1)
    out = path.with_name("served")
    with trajstore.Trajectory(path) as run:
        trajstore.export(run[0], out)
        own = put_files(out, ".git/HEAD", "README.md", "variables/notes.txt", "assets.extra/warmup")
        put_files(out, "keras_metadata.pb", "variables/variables.data-00001-of-00002")
        trajstore.export(run[1], out, force=True)
        trajstore.export(run[1], fresh := path.with_name("fresh"))
    assert contents(out).keys() == {*contents(fresh), *own} and own.items() <= contents(out).items()
    stored = importlib.import_module("tensorflow").saved_model.load(str(out)).variables
    np.testing.assert_equal(
        [one.numpy() for one in stored], trajstore.Trajectory(path).get_weights()
    )


def test_a_group_in_the_name_of_a_recovered_copy_is_refused(path, capsys):
    train(path, 1)
    before = contents(path.parent)
    for group in ("a", "a/b", ""):
        assert main(["recover", str(path), f"{path.parent}/all.tar::{group}"]) == 2
        assert "names a group" in capsys.readouterr().err
    with pytest.raises(UsageError, match="names a group"):
        trajstore.recover(path, "memory://bucket/all.tar::a")
    assert contents(path.parent) == before
    (odd := path.with_name("a::b")).mkdir()
    for command in ("recover", "convert"):
        assert main([command, str(path), str(odd / f"{command}.tar")]) == 0
        assert trajstore.Trajectory(odd / f"{command}.tar").group is None


def modes(folder):
    return {stat.S_IMODE(one.stat().st_mode) for one in folder.rglob("*") if one.is_file()}


@pytest.mark.parametrize("mode", [0o600, 0o640])
@pytest.mark.parametrize("segmented", [False, True])
def test_all_that_comes_from_a_private_archive_is_as_private(path, mode, segmented):
    trajstore.Trajectory(path, "w", segmented=segmented).close()
    for file in (one for one in path.parent.rglob("*") if one.is_file()):
        file.chmod(mode)
    seen = set()
    train(
        path, 2, after_log=lambda _: trajstore.Trajectory(path) and seen.update(modes(path.parent))
    )
    trajstore.convert(path, path.with_name("copy.tar"))
    trajstore.convert(path, path.with_name("small.tar"), max_size="1MB")
    trajstore.recover(path, path.with_name("recovered.tar"))
    with trajstore.Trajectory(path) as run:
        trajstore.export(run[-1], path.with_name("last.npz"))
        trajstore.export(run.average(), path.with_name("average.safetensors"))
    assert main(["view", str(path), "--html", str(path.with_name("report.html"))]) == 0
    trajstore.Trajectory(path, "w").close()
    assert modes(path.parent) == seen == {mode}


def test_an_output_is_as_private_as_the_file_that_it_replaces_and_as_the_umask(path):
    train(path, 1)
    (folder := path.with_name("outputs")).mkdir()
    for name in ("copy.tar", "last.npz"):
        (folder / name).touch(0o600)
    trajstore.convert(path, folder / "copy.tar", force=True)
    trajstore.export(trajstore.Trajectory(path)[-1], folder / "last.npz", force=True)
    trajstore.convert(path, public := path.with_name("public.tar"))
    os.umask(0o077)
    trajstore.convert(path, folder / "new.tar")
    assert modes(folder) == {0o600} and stat.S_IMODE(public.stat().st_mode) == 0o644


def test_a_group_that_the_user_is_not_in_does_not_become_another(path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    path.touch(0o640)
    (copy := path.with_name("copy")).touch(0o644)
    fields = list(path.stat())
    fields[stat.ST_GID] += 1
    real = os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "chown", refuse)
        patch.setattr(os, "stat", lambda p: os.stat_result(fields) if p == str(path) else real(p))
        permissions.limit(str(copy), str(path))
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600


def is_killed(action, at_change):
    """Run it in a child, which is killed before that many changes to the file system's names."""
    if child := os.fork():
        _, status = os.waitpid(child, 0)
        assert status in (0, signal.SIGKILL)
        return bool(status)
    changes = itertools.count(1)

    def mortal(function):
        def call(*arguments, **options):
            if next(changes) == at_change:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    try:
        for name in ("link", "replace", "rename", "unlink", "mkdir", "rmdir"):
            setattr(os, name, mortal(getattr(os, name)))
        action()
        os._exit(0)
    finally:
        os._exit(1)


def export_last(source, out):
    trajstore.export(trajstore.Trajectory(source)[-1], out.with_suffix(".npz"), force=True)


COMMANDS = {
    "convert": lambda source, out: trajstore.convert(source, out, force=True),
    "recover": lambda source, out: trajstore.recover(source, out, force=True),
    "export": export_last,
    "replace": lambda source, out: trajstore.Trajectory(out, "w").close(),
    "train": lambda source, out: train(out, len(trajstore.Trajectory(out)) + 1),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", COMMANDS)
def test_what_a_killed_command_leaves_is_removed_by_the_next(path, name):
    train(path, 2)
    out = path.with_name("outputs") / "out.tar"
    for at_change in itertools.count(1):
        shutil.rmtree(out.parent, ignore_errors=True)
        train(out, 1)
        if not is_killed(lambda: COMMANDS[name](path, out), at_change):
            break
        if len(trajstore.Trajectory(out)):  # whichever archive is there has its state
            shutil.copytree(out.parent, other := path.with_name(f"after {at_change}"))
            weights, _ = train(other / out.name, 6)
            arrays.assert_same_bits(weights, plain_runs.unbroken(6))
        COMMANDS[name](path, out)
        left = set(os.listdir(out.parent)) - {out.name, "out.npz"}
        assert left == {one.name for one in state_files(out)}, at_change
        assert len(left) == (name != "replace"), (at_change, left)
    assert at_change > 3


def test_the_temporary_folder_of_a_living_command_stays(path):
    with scratch.folder_beside(str(path), "run.tar") as folder:
        train(path, 1)
        assert os.path.isdir(folder) and stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    assert not list(path.parent.glob(".trajstore*"))
