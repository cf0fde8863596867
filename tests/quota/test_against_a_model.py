"""Random runs, rules, kills and readers, against a plain model of what must be there.

A kill is a copy of the folder, made right after some change to a file. The run goes on in the copy.
"""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import trajstore
from tests.support import faults, quotas
from trajstore import Keep
from trajstore.errors import NotFoundError, StorageError

_COUNTS = st.none() | st.integers(1, 3)
_RULES = st.fixed_dictionaries(
    {"last": st.integers(1, 3), "best": _COUNTS, "every": st.none() | st.integers(1, 7)}
)
_LIVES = st.fixed_dictionaries(
    {
        "frames": st.integers(1, 25),
        "kill": st.floats(0, 1),  # how far into the changes that these frames make
        "tag": st.booleans(),
        "reading": st.integers(15, 60),  # the changes between two readings
    }
)


class Model:
    """What a user may rely on."""

    def __init__(self, frames, options):
        self.frames, self.options, self.tags = frames, options, {}
        self.most = options["max_tolerance"] if options["max_size"] else 0

    def exact(self, count):
        return {count - 1, min(count - 1, 17), *self.tags.values()}

    def staying(self, count):
        keep, steps = self.options["keep"], range(count)
        best = sorted(steps, key=quotas.loss)[: (keep and keep.best) or 0]
        return {*self.exact(count), *best, *(steps[-keep.last :] if keep else ())}

    def chosen(self, count):
        keep = self.options["keep"]
        spaced = range(0, count, keep.every or count) if keep else range(count)
        return {*self.staying(count), *spaced}

    def check(self, path, least):
        """Returns how many frames had been appended, which is at least so many."""
        with trajstore.Trajectory(path) as run:
            count = len(run.logs["step"])
            assert {name: int(run.at(name).label) for name in self.tags} == self.tags
        assert count >= least
        if count:
            kept = quotas.assert_sound(path, self.frames[:count], self.most, self.exact(count))
            assert self.staying(count) <= set(kept)
            assert self.options["max_size"] or self.chosen(count) - {0} <= set(kept)
        return count


def read(reader, model, held):
    """Read some frames, among them one that was taken long ago. None may give a wrong value."""
    for frame in (*held, *reader[1::3]):
        try:
            quotas.assert_true(frame, model.frames, model.most)
        except NotFoundError as error:
            assert "dropped" in str(error) and int(frame.label) not in model.tags.values()
        except StorageError as error:
            assert frame in held and "Take it from the run again" in str(error)


def live(path, model, count, life, copy):
    """Append some frames. Leaves a copy as a kill would, and returns how many that must have."""
    promised, failures, killed, readers = [count], [], [], []

    def on_change(changes):
        try:
            if not killed and readers and changes >= life["kill"] * 14 * life["frames"]:
                killed.append((promised[-1], dict(model.tags)))
                # With the lease, the next writer would first wait to see that it has run out.
                shutil.copytree(path.parent, copy, ignore=shutil.ignore_patterns("writer"))
            if readers and changes % life["reading"] == 0:
                read(readers[0], model, readers[1:])
        except BaseException as error:  # this is the writer's thread
            failures.append(error)

    with pytest.MonkeyPatch.context() as patch:
        disk = quotas.Disk(patch, path.parent, on_change)
        with trajstore.Trajectory(path, "a", **model.options) as run:
            run.flush()
            with trajstore.Trajectory(path) as reader:
                readers += [reader, *reader[-2:]]
                for step in range(count, count + life["frames"]):
                    quotas.append(run, model.frames[: step + 1], step)
                    if life["tag"] and step == count and len(model.tags) < 2:
                        run.tag(f"t{step}", -1)
                        model.tags[f"t{step}"] = step
                    run.flush()
                    promised.append(step + 1)
                    if step % 4 == 3:
                        reader.refresh()
                        assert reader[-1].label == str(step)
                readers.clear()
    if failures:
        raise failures[0]
    assert disk.peak <= (model.options["max_size"] or disk.peak)
    total = model.check(path, promised[-1])
    assert set(quotas.steps(path)) <= model.chosen(total) | {0}
    if not killed:
        shutil.copytree(path.parent, copy)
        return total
    least, model.tags = killed[0]
    return least


@pytest.mark.filterwarnings("ignore:.*may be too small")
# A second kill may come just while a writer sets the first one's torn write aside.
@pytest.mark.filterwarnings("ignore:.*more zeros than an archive")
@settings(max_examples=150 if faults.THOROUGH else 10, phases=[Phase.generate])
@given(
    seed=st.integers(0, 99),
    pace=st.sampled_from([1e-3, 0.05, 1.0]),
    max_size=st.integers(420_000, 800_000) | st.none(),
    most=st.sampled_from([0.1, 0, 0.01]),
    rules=st.none() | _RULES,
    segmented=st.booleans(),
    lives=st.lists(_LIVES, min_size=2, max_size=4),
)
def test_every_promise_holds(seed, pace, max_size, most, rules, segmented, lives):
    keep = Keep(**rules or {"last": 2}) if rules or not max_size else None
    options = {"max_size": max_size, "max_tolerance": most, "keep": keep, "segmented": segmented}
    model, count = Model(quotas.walk(101, seed, 6000, pace), options), 0
    with tempfile.TemporaryDirectory() as folder:
        for number, life in enumerate(lives):
            copy = Path(folder, str(number + 1))
            least = live(Path(folder, str(number), "run.tar"), model, count, life, copy)
            tags = [f"t{step}" for step in range(len(model.frames))]
            with trajstore.Trajectory(copy / "run.tar") as run:  # one may have just been written
                model.tags |= {name: int(run.at(name).label) for name in tags if name in run}
            count = model.check(copy / "run.tar", least)
        quotas.write(copy / "run.tar", model.frames[: count + 1], "a", count, **options)
        model.check(copy / "run.tar", count + 1)
        quotas.assert_nothing_is_left_over(copy / "run.tar")
