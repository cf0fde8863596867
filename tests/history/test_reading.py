import ctypes

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from trajstore import errors

FRAMES = arrays.drifting(12)
LOSSES = [5, 4, np.nan, 1, 2, 1, 3, 3, 3, 3, 3]


@pytest.fixture
def run(path):
    with trajstore.Trajectory(path, "w", keyframe_interval=5) as run:
        run.append(FRAMES[0], "start")
        for i, loss in enumerate(LOSSES, 1):
            run.append(FRAMES[i], str(10 * i), metrics={"val_loss": loss, "acc": i, "odd": -i})
    with trajstore.Trajectory(path) as run:
        yield run


def test_int_is_a_position_and_str_a_label(run):
    assert run[10].label == "100"
    assert run["10"] == run.at("10") == run[1] == run[np.int64(-11)] == run[run[1]]
    assert run[1] != run[2] and len({run[1], run["10"]}) == 1
    assert run[3].index == 3
    arrays.assert_same_list(run.get_weights("30"), FRAMES[3].values())


def test_slices_and_lists_are_views(run):
    view = run[2:9:3]
    assert (view.frames, view[-1].index, view[::-1].frames) == (
        ["20", "50", "80"],
        8,
        ["80", "50", "20"],
    )
    assert run[[1, "start", run[-1]]].frames == ["10", "start", "110"]
    assert run[run.metrics["val_loss"] == 1].frames == ["40", "60"]
    assert "50" in view and "10" not in view and run[5] in view
    assert view.best("val_loss").label == "50"


def test_unknown_things_are_errors_that_say_what_exists(run):
    with pytest.raises(KeyError, match=r"run\.tar: no frame is labelled '7'.*'start', '10'"):
        run.at("7")
    with pytest.raises(IndexError, match=r"0 to 11.*pass the text '20'"):
        run[20]
    with pytest.raises(KeyError, match="Did you mean 'kernel'"):
        run[0]["kernal"]
    with pytest.raises(KeyError, match="'val_loss', 'acc'"):
        run.best("loss")
    with pytest.raises(errors.UsageTypeError, match=r"found 1\.5"):
        run[1.5]


def test_metrics_are_arrays_with_nan_for_gaps(run):
    np.testing.assert_array_equal(run.metrics["val_loss"], [np.nan, *LOSSES])


def test_best_skips_nan_and_asks_where_it_cannot_tell(run):
    assert (run.best("val_loss").label, run.best("acc").label) == ("40", "110")
    assert run.best("val_loss", "max").label == "10"
    with pytest.raises(ValueError, match="mode='min'"):
        run.best("odd")


@pytest.mark.parametrize(
    "index",
    [
        ...,
        3,
        -1,
        (3, 4),
        np.s_[5:9],
        np.s_[::-3, 2],
        np.s_[:, 1],
        np.s_[4:4],
        [1, 5],
        np.s_[2, [1, 3]],
    ],
    ids=str,
)
def test_series_is_numpy_indexing_stacked(run, index):
    expected = np.stack([frame["kernel"][index] for frame in FRAMES])
    arrays.assert_same_bits(run.series("kernel", index), expected)


def test_series_names_the_frame_that_does_not_fit(path):
    with trajstore.Trajectory(path, "w") as run:
        for size in (2, 2, 3):
            run.append({"w": np.ones(size)}, extras={"loss": np.full(2, size)})
        with pytest.raises(ValueError, match=r"frame '2'.*\(2,\).*\(3,\)"):
            run.series("w")
        with pytest.raises(IndexError, match="frame '0'"):
            run.series("w", 2)
        assert run.series("loss", 0).tolist() == [2, 2, 3]


def test_reading_in_order_decodes_each_frame_once(run, decoded):
    for frame in run:
        frame["kernel"]
    assert len(decoded) == len(FRAMES)


def test_any_frame_is_at_most_a_keyframe_interval_away(run, decoded):
    arrays.assert_same_frame(run[9], FRAMES[9])
    assert len(decoded) == 5


def test_one_tensor_or_row_is_read_without_the_rest(path, decoded):
    frames = arrays.write(path, arrays.drifting(3, shapes={"big": (1024, 1024), "small": (100,)}))
    with trajstore.Trajectory(path) as run:
        run[-1]["small"]
        assert [size for _, size in decoded] == [400] * 3
        arrays.assert_same_bits(run.series("big", 700), [frame["big"][700] for frame in frames])
        assert sum(size for _, size in decoded) < frames[0]["big"].nbytes / 2


@pytest.mark.parametrize("mode", ["r", "a"])
def test_writing_into_a_value_that_was_read_changes_no_other(path, mode):
    def spoil(array):  # as `torch.from_numpy(array).mul_` does, although it is read-only
        ctypes.memset(array.ctypes.data, 0xFF, array.nbytes)

    frames = [{**one, "frozen": np.arange(5000.0)} for one in arrays.drifting(4)]
    arrays.write(path, frames)
    with trajstore.Trajectory(path, mode) as run:
        earlier, average = run[2]["frozen"], run.average()
        for frame, expected in zip([*run, *run], frames * 2, strict=True):
            arrays.assert_same_frame(frame, expected)
            for array in (*frame.values(), *map(frame.__getitem__, frame), average["frozen"]):
                spoil(array)
        for array in (earlier, average["frozen"]):
            arrays.assert_same_bits(array, frames[0]["frozen"])
