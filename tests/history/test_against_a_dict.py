"""Any sequence of calls leaves the archive like a plain dict of dicts."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import trajstore
from tests.support import arrays
from trajstore._formats.packed.log import appender, commit_writer, index, lists, tree

GROUPS = st.sampled_from([None, "run1", "run10", "../é"])
LABELS = st.one_of(st.sampled_from(["0", "1", "a/b", ""]), st.text(max_size=3))
CHANGES = st.dictionaries(
    st.sampled_from(["w", "b/x", "é"]), st.sampled_from(["nudge", "nudge", "new", "drop"])
)


class Archive(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "run.tar")
        self.patch = pytest.MonkeyPatch()
        # Small pages, so that short histories reach every level of the index.
        self.patch.setattr(appender, "ROOT_EVERY", 3)
        self.patch.setattr(commit_writer, "MEMBER_BYTES", 2000)
        self.patch.setattr(lists, "_FAN_OUT", 2)
        self.patch.setattr(lists, "_LEAF_ROWS", 3)
        for name in ("_LISTS_IN_ROOT", "_KEYS_IN_ROOT", "_GROUPS_IN_ROOT"):
            self.patch.setattr(index, name, 2)
        for name in ("_LEAF_KEYS", "_CHILDREN"):
            self.patch.setattr(tree, name, 3)
        self.rng = np.random.default_rng(0)
        self.live, self.truth, self.group = {}, {None: {}}, None
        self.run = trajstore.Trajectory(self.path, "x", keyframe_interval=3)

    def teardown(self):
        self.run.close()
        self.patch.undo()
        for group, frames in self.truth.items():
            if frames:
                arrays.assert_holds(self.path, frames.values(), group=group)
        self.folder.cleanup()

    def change(self, changes):
        for name, how in changes.items():
            if how == "drop":
                self.live.pop(name, None)
            elif how == "new" or name not in self.live:
                dtype = arrays.DTYPES[self.rng.integers(len(arrays.DTYPES))]
                self.live[name] = arrays.random_bits(
                    self.rng, dtype, (self.rng.choice([0, 3, 400]),)
                )
            else:
                raw = self.live[name].view(np.uint8).copy()
                raw[::16] ^= self.rng.integers(0, 2, raw[::16].shape, np.uint8)
                self.live[name] = raw.view(self.live[name].dtype)
        return dict(self.live)

    @rule(changes=CHANGES, label=LABELS)
    def append(self, changes, label):
        frame = self.change(changes)
        if label in self.truth[self.group]:
            with pytest.raises(ValueError, match="is taken"):
                self.run.append(frame, label)
        else:
            self.run.append(frame, label)
            self.truth[self.group][label] = frame

    @rule(changes=CHANGES, label=LABELS)
    def supersede(self, changes, label):
        self.truth[self.group][label] = frame = self.change(changes)
        self.run.save_weights(frame, label)

    @rule(group=GROUPS, mode=st.sampled_from("aaaaw"), interval=st.integers(1, 5))
    def reopen(self, group, mode, interval):
        self.run.close()
        self.run = trajstore.Trajectory(self.path, mode, group, keyframe_interval=interval)
        if mode == "w":
            self.truth = {} if group is None else {**self.truth, group: {}}
        self.group = group
        self.truth.setdefault(group, {})

    @precondition(lambda self: self.truth[self.group])
    @rule(pick=st.integers(0, 100), afresh=st.booleans())
    def read(self, pick, afresh):
        frames = self.truth[self.group]
        label = list(frames)[pick % len(frames)]
        run = trajstore.Trajectory(self.path, group=self.group) if afresh else self.run
        arrays.assert_same_frame(run.at(label), frames[label])
        assert run.at(label) == self.run[pick % len(frames)]

    @rule()
    def flush(self):
        self.run.flush()

    @invariant()
    def labels_agree(self):
        assert self.run.frames == list(self.truth[self.group])


TestArchive = Archive.TestCase
TestArchive.settings = settings(max_examples=60, stateful_step_count=40)
