"""docs/tutorial.md, followed as a reader would: save each script, then type each command."""

import re
import shlex
import signal

import pytest

import trajstore
from tests.support.processes import ROOT, python

pytestmark = pytest.mark.xdist_group("tutorial")

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", PAGE, re.M | re.S)
SCRIPTS = [text for language, text in BLOCKS if language == "python"]
# Each command, in the page's order, with the output that the page shows for it.
SHOWN = {
    command: output
    for language, text in BLOCKS
    if language == "console"
    for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.M)
}
CRASH, RESUME = "python resume.py --crash", "python resume.py"


def execute(command, folder):
    program, *arguments = shlex.split(command)
    if program == "trajstore":
        return python("-m", program, *arguments, cwd=folder)
    assert program == "python"
    # As a module, so that it can import the files beside it, as a script can.
    module, *arguments = arguments[0].removesuffix(".py"), *arguments[1:]
    options = {"cwd": folder, "keras": "tensorflow", "check": command != CRASH}
    return python("-m", module, *arguments, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def done(folder):
    for script in SCRIPTS:
        (folder / re.match(r"# (\w+\.py)\n", script)[1]).write_text(script, encoding="utf-8")
    return {command: execute(command, folder) for command in SHOWN}


def words(output):
    """Each line's words, without what differs between machines: times and measured numbers."""
    output = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "TIME", output)
    return [line.split() for line in re.sub(r"\d+\.\d+", "NUMBER", output).splitlines()]


def test_no_block_or_command_is_left_out():
    assert {language for language, _ in BLOCKS} == {"python", "console"}
    assert len(SHOWN) == len(re.findall(r"^\$ ", PAGE, re.M))


@pytest.mark.parametrize("command", [c for c in SHOWN if c not in (CRASH, RESUME)])
def test_command_prints_what_the_page_shows(done, command):
    assert words(done[command].stdout) == words(SHOWN[command])
    assert "TrajstoreWarning" not in done[command].stderr


def test_replay_goes_from_an_untrained_model_to_a_trained_one(done, folder):
    printed = dict(re.findall(r"frame (\d): accuracy (.*)", done["python look.py"].stdout))
    assert float(printed["0"]) < 0.3 and float(printed["6"]) > 0.75
    with trajstore.Trajectory(folder / "run.tar") as run:
        for label in "1", "6":
            assert printed[label] == f"{run.at(label).metrics['val_acc']:.2f}"


def test_diff_command_has_the_figures_of_the_method(done, folder):
    header, *rows = map(str.split, done["trajstore diff run.tar 1 6"].stdout.splitlines()[1:-1])
    with trajstore.Trajectory(folder / "run.tar") as run:
        changes = run.diff("1", "6")
        for row in rows:
            relative = float(row[header.index("relative")])
            assert 0 < relative == pytest.approx(changes[row[0]].relative, rel=1e-3)


def test_killed_script_skips_the_epochs_that_are_done(done):
    assert done[CRASH].returncode == -signal.SIGKILL
    assert done[CRASH].stdout + "Killed\n" == SHOWN[CRASH]  # the last line is the shell's
    # On a slow disk an epoch may be trained again, as the page says; but never the whole fit.
    assert done[RESUME].stdout.endswith(SHOWN[RESUME])
    assert "epoch 1\n" not in done[RESUME].stdout


def test_resumed_run_equals_the_unbroken_one_bit_for_bit(done, folder):
    with (
        trajstore.Trajectory(folder / "run.tar") as unbroken,
        trajstore.Trajectory(folder / "resumed.tar") as resumed,
    ):
        assert resumed.frames == unbroken.frames
        for a, b in zip(unbroken, resumed, strict=True):
            assert {n: a[n].tobytes() for n in a} == {n: b[n].tobytes() for n in b}
    assert len(list(folder.glob("resumed.tar.state-*"))) == 1


def test_long_run_is_within_its_quota_and_has_kept_its_accuracy(done, folder):
    files = (one for one in folder.rglob("*") if "long.tar" in str(one) and one.is_file())
    assert sum(one.stat().st_size for one in files) <= 8_000_000
    found, logged = map(float, re.findall(r"0\.\d+", done["python quota.py"].stdout))
    assert found == pytest.approx(logged, abs=0.02)
