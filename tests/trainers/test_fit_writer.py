"""The recorder needs no framework: this loop is one number."""

import contextlib

import pytest

import trajstore
from trajstore._base.fields import FrameFields
from trajstore._trainers.fit_writer import FitWriter, Settings, next_fit
from trajstore._trainers.loop import Loop
from trajstore._trainers.ray import restarts


class Number(Loop):
    def __init__(self, run, value=0, owner=None):
        self.run, self.value, self.owner = run, value, owner

    def snapshot(self, with_state):
        return self.run._run.capturer.snapshot({"w": self.value})

    def logs(self):
        return {"loss": 1 / self.value}

    def fields(self, with_metrics):
        return FrameFields(run=self.owner)

    def probe(self):
        return self.value


def train(loop, at, values, period=1):
    recorder = FitWriter(loop.run._run.writer, loop, Settings(), at, {})
    recorder.begin()
    for loop.value in values:
        recorder.advance(epochs=1)
        if recorder.count % period == 0:
            recorder.log()
        recorder.epoch_ended()
    recorder.end()


def test_labels_go_on_over_fits_and_a_jump_finds_its_parent(path):
    with trajstore.Trajectory(path, "w") as run:
        train(Number(run), next_fit(run._run.writer, "epochs", 0), range(1, 6), period=2)
        with pytest.warns(match="jumps"):
            train(Number(run, 2), next_fit(run._run.writer, "epochs", 0), [8])
        assert [(f.label, f.fit, f.parent, f["w"]) for f in run] == [
            *((str(n), 0, None, n) for n in (0, 2, 4, 5)),
            ("5.start", 1, "2", 2),
            ("6", 1, None, 8),
        ]


@pytest.mark.parametrize(
    ("folder", "resumed", "labels"),
    [
        ("ours", "6", "0 1 2 3 4 5 6 7"),  # Ray never took report 7
        ("ours", "1", "0 1 2 3 4 5 6 7"),
        ("ours", "7", "0 1 2 3 4 5 6 7 8"),
        ("ours", None, "0 1 2 3 4 5 6 7 7.start 8"),  # its checkpoints are gone
        ("theirs", "6", "0 1 2 3 4 5 6 7 7.start 8"),
    ],
)
def test_only_our_own_unreported_frames_are_superseded(path, folder, resumed, labels):
    warns = pytest.warns(match="jumps") if ".start" in labels else contextlib.nullcontext()
    with trajstore.Trajectory(path, "w") as run, warns:
        train(
            Number(run, 0, "ours"), restarts.wind_back(run._history, "ours", 0, None), range(1, 8)
        )
        at = restarts.wind_back(run._history, folder, 0, resumed and run[resumed]._stored.info)
        train(Number(run, int(resumed or 0), folder), at, [99])
        assert run.frames == labels.split()
        assert run[-1 if ".start" in labels else int(resumed) + 1]["w"] == 99
