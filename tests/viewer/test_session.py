"""What the viewer answers, against NumPy on the whole tensors."""

import base64

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajstore
from tests.support import arrays, processes
from trajstore._cli import main
from trajstore._viewer import layouts
from trajstore._viewer.session import ViewerSession

RUN = "(unnamed)"


def ask(session, question, **query):
    return session.answer(question, {"run": RUN, "a": [RUN, 0], "b": [RUN, -1]} | query)


def of(path, *frames):
    arrays.write(path, frames)
    return ViewerSession([str(path)])


def floats(text):
    return np.frombuffer(base64.b64decode(text), "<f4")


def places(layout):
    _, _, height, width = layout.whole
    return np.array(
        [[layout.flat(row, column) for column in range(width)] for row in range(height)]
    )


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=5).map(tuple),
    st.sampled_from(["conv/kernel", "conv.weight", "table"]),
    st.sampled_from(["f4", "f8", "i8", ml_dtypes.bfloat16]),
    st.integers(1, 9),
    st.data(),
)
def test_each_pixel_keeps_its_largest_and_the_figures_are_of_all(
    tmp_path_factory, shape, name, dtype, pixels, data
):
    rng = np.random.default_rng(len(shape))
    a, b = (rng.normal(0, 50, (2, *shape))).astype(dtype)
    if dtype != "i8" and data.draw(st.booleans()):
        b.flat[rng.integers(b.size)] = np.nan
    session = of(tmp_path_factory.mktemp("pixels") / "run.tar", {name: a}, {name: b})
    sides = {"a": a.astype("f8"), "b": b.astype("f8"), "delta": b.astype("f8") - a.astype("f8")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layouts, "BAND", data.draw(st.sampled_from([5, 20, 1000])))
        layout = layouts.of(name, shape)
        window = [data.draw(st.integers(0, size - 1)) for size in layout.whole[2:]]
        window += [
            data.draw(st.integers(1, size - at))
            for size, at in zip(layout.whole[2:], window, strict=True)
        ]
        whole = ask(session, "picture", tensor=name, pixels=pixels)
        near = ask(session, "close-up", tensor=name, pixels=pixels, window=window)
        cell = ask(session, "cell", tensor=name, window=window)
    at = places(layout)
    assert sorted(at[at < a.size]) == list(range(a.size))
    for side, values in sides.items():
        matrix = np.append(values, 0)[np.minimum(at, a.size)]
        for answer in (whole, near):
            (top, left, height, width), (down, across) = answer["window"], answer["factors"]
            seen = np.abs(matrix[top : top + height, left : left + width])
            expected = [
                seen[y : y + down, x : x + across].max()
                for y in range(0, height, down)
                for x in range(0, width, across)
            ]
            np.testing.assert_allclose(
                np.abs(floats(answer["images"][side]["values"])), expected, 1e-6
            )
        finite, found = values[np.isfinite(values)], whole["whole"][side]
        assert found["odd"] == values.size - finite.size
        if finite.size:
            expected = [finite.min(), finite.max(), np.sqrt(np.mean(finite**2))]
            np.testing.assert_allclose(
                [found[one] for one in ("min", "max", "rms")], expected, 1e-6
            )
    np.testing.assert_allclose(abs(matrix[cell["place"]]), seen.max(), 1e-6)
    height, width = layout.item
    norms = np.sqrt(
        (matrix.reshape(-1, height, matrix.shape[1] // width, width) ** 2).sum((1, 3))
    ).ravel()
    listed = [norms[one["number"]] for one in whole["whole"]["items"]]
    np.testing.assert_allclose(listed, np.sort(norms[norms != 0])[::-1][:12], 1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("conv2d/kernel", (3, 3, 4, 6), 3),
        ("features.0.weight", (6, 3, 3, 3), 0),
        ("conv1d/kernel", (5, 4, 6), 2),
        ("conv3d.weight", (6, 4, 2, 3, 3), 0),
        ("nameless", (6, 4, 1, 1), 0),
    ],
)
def test_a_convolution_is_laid_out_by_filters(name, shape, axis):
    layout = layouts.of(name, shape)
    filters, (height, width) = np.unravel_index(places(layout), shape)[axis], layout.item
    strips = filters.reshape(-1, height, filters.shape[1] // width, width).swapaxes(1, 2)
    assert [set(one) for one in strips.reshape(6, -1).tolist()] == [{n} for n in range(6)]


def test_values_that_float32_cannot_hold(path):
    old = {"n": np.int64(2**60), "tiny": np.zeros(2), "huge": np.float32([3e38, 0])}
    new = {"n": np.int64(2**60 + 9), "tiny": np.array([1e-200, 1e-300]), "huge": -old["huge"]}
    session = of(path, old, new)
    found = {name: ask(session, "picture", tensor=name) for name in old}
    assert [one["texts"] for one in found["n"]["images"].values()] == [
        [str(2**60)],
        [str(2**60 + 9)],
        ["9"],
    ]
    assert ask(session, "scalar", tensor="n")["texts"] == [str(2**60), str(2**60 + 9)]
    assert floats(found["tiny"]["images"]["delta"]["values"]).all()
    assert found["tiny"]["whole"]["items"][0]["norm"] == 1e-200
    assert found["huge"]["whole"]["delta"]["min"] == pytest.approx(-6e38)


def test_the_map_shows_nan_for_as_long_as_it_is_there_but_no_mask(path):
    frames = [
        {"a/w": np.array([x, i]), "b/mask": np.array([-np.inf, 0])}
        for i, x in enumerate([1, np.nan, np.nan, np.nan])
    ]
    cells = floats(ask(of(path, *frames), "survey")["cells"]).reshape(2, 4)
    assert cells[:, 1:].tolist() == [[np.inf] * 3, [0] * 3]


def test_a_histogram_counts_what_is_outside_it(path):
    frames = arrays.drifting(5, shapes={"w": (2000,)})
    frames[3] = {"w": np.append(frames[3]["w"][:1900], [1e6] * 99 + [np.nan]).astype("f4")}
    found = ask(of(path, *frames), "histogram", tensor="w")
    assert found["edges"][-1] < 100 and found["shares"][3][-1] == pytest.approx(99 / 1999, 1e-4)
    assert (found["ranges"][3]["max"], found["ranges"][3]["odd"]) == (1e6, 1)
    np.testing.assert_allclose(np.sum(found["shares"], 1), 1, 1e-4)


def test_a_histogram_of_some_frames_has_those_with_the_extremes(path):
    frames = arrays.drifting(300, shapes={"w": (9,)})
    frames[152], frames[155] = {"w": np.full(9, 1e6, "f4")}, {"w": np.full(9, np.nan, "f4")}
    assert {152, 155} < set(ask(of(path, *frames), "histogram", tensor="w")["frames"])


def test_the_first_nan_is_listed_first(path):
    broken = np.where(np.arange(5000)[:, None] < 1000, 0, np.full((5000, 3), np.nan))
    found = ask(of(path, {"w": np.zeros((5000, 3))}, {"w": broken}), "picture", tensor="w")
    assert [one["place"] for one in found["whole"]["items"]] == [(1000 + i, 0) for i in range(12)]


def test_frames_of_two_runs_are_paired_and_the_rest_is_named(path):
    for group, n in (("x", ""), ("y", "_7")):
        frame = {
            f"dense{n}": {"kernel": np.full((2, 2), len(n) + 1.0)},
            group: 1,
            "grown": np.ones(len(n) + 1),
        }
        arrays.write(path, [frame], "a", group=group)
    session, pair = ViewerSession([str(path)]), {"a": ["x", 0], "b": ["y", 0]}
    rows = {
        row["name"]: row.get("fate") or row["l2"]
        for row in ask(session, "difference", **pair)["rows"]
    }
    assert rows.items() >= {"grown": "1 → 3", "x": "only in A", "y": "only in B"}.items()
    assert "shape is 1" in ask(session, "picture", tensor="grown", **pair)["notices"]["a"]


def test_superseded_and_annotated_frames_are_noticed(path):
    session = of(path, *(frames := arrays.drifting(4)))
    edition = ask(session, "runs")["edition"]
    assert not ask(session, "survey")["findings"]
    with trajstore.Trajectory(path, "a") as run:
        run.annotate(1, {"test": 0.5})
        assert ask(session, "runs")["edition"] == edition
        assert ask(session, "curves")["metrics"][0]["values"] == [None, 0.5, None, None]
        run.save_weights({name: array * np.nan for name, array in frames[2].items()}, "2")
        run.append(frames[3])
    assert ask(session, "runs")["edition"] != edition
    assert ask(session, "survey")["findings"][0]["frame"] == "2"


def test_a_pattern_takes_in_new_archives(path):
    arrays.write(path, [{"n": 1}])
    session = ViewerSession([str(path.with_name("*.tar"))])
    assert [one["name"] for one in ask(session, "runs")["runs"]] == ["run.tar"]
    arrays.write(path.with_name("second.tar"), [{"n": 1}])
    assert [one["name"] for one in ask(session, "runs")["runs"]] == ["run.tar", "second.tar"]


def test_old_archive_does_not_start_over_at_each_look():
    session = ViewerSession([str(processes.ROOT / "tests/legacy/dense.zip")])
    version = ask(session, "runs")["version"]
    assert ask(session, "runs", known=version) == {"version": version}
    assert ask(session, "picture", tensor="dense/kernel")["whole"]["delta"]["changed"]


def test_tensors_of_middle_frames_are_listed_and_counters_are_no_change(path):
    frames = [{"bn.weight": [3.0, 4], "bn.count": 5 * i} for i in range(3)]
    frames[1]["mid"] = 1.0
    session = of(path, *({name: np.array(value) for name, value in one.items()} for one in frames))
    assert floats(ask(session, "survey")["cells"])[1:3].tolist() == [0, 0]
    assert "mid" in [one["name"] for one in ask(session, "tensors")["tensors"]]


def test_report_of_a_damaged_archive_says_where(path, tmp_path):
    arrays.write(path, arrays.drifting(4), parity=False)
    data = bytearray(path.read_bytes())
    data[trajstore.Trajectory(path)[3]._stored.reader.table.chunks[0].offset] ^= 1
    path.write_bytes(data)
    assert main(["view", str(path), "--html", str(tmp_path / "out.html")]) == 0
    assert "frame '3', 'kernel': checksum mismatch" in (tmp_path / "out.html").read_text()
