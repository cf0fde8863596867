import keras
import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from tests.support.training import X, Y, fit, raising, small_model
from trajstore._cli import main
from trajstore.errors import NotFoundError, TrajstoreWarning, UsageError

pytestmark = pytest.mark.usefixtures("keras")
SCRIPT = processes.ROOT / "tests" / "support" / "resumable.py"


def noisy_model(**adam):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    steps = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *steps])
    model.compile(keras.optimizers.Adam(0.01, **adam), "mse")
    return model


def on_backend(name):
    return [pytest.mark.full, pytest.mark.xdist_group(name)]


@pytest.mark.parametrize(
    ("package", "backend", "kills", "epochs_left"),
    [
        pytest.param(
            "keras",
            "tensorflow",
            ["epoch:3", "between:6"],
            4,
            marks=pytest.mark.xdist_group("tensorflow"),
        ),
        pytest.param("keras", "jax", ["epoch:5"], 6, marks=on_backend("jax")),
        pytest.param("keras", "torch", ["epoch:7"], 4, marks=on_backend("torch")),
        pytest.param("tf_keras", "tensorflow", ["epoch:6"], 5, marks=pytest.mark.full),
    ],
)
def test_killed_script_run_again_ends_bit_for_bit_the_same(
    tmp_path, path, package, backend, kills, epochs_left
):
    def run(*arguments, **options):
        return processes.python(SCRIPT, package, *arguments, keras=backend, **options)

    _, expected = run(tmp_path / "straight.tar").stdout.split()
    for kill in kills:
        assert run(path, kill, check=False).returncode == -9
    done = run(path)
    assert done.stdout.split() == [str(epochs_left), expected] and "Trajstore" not in done.stderr
    with trajstore.Trajectory(path) as history:
        assert history.frames == [*map(str, range(11)), "10.end"]
        assert [len(view) for view in history.fits] == [5, 7]
        assert not any(frame.state for frame in history)
    assert len(list(tmp_path.glob("run.tar.state*"))) == 3


@pytest.mark.full
def test_complete_groups_are_skipped_and_more_epochs_go_on(path, new_process):
    def script(epochs, *callbacks):
        new_process()
        results = []
        for fold in "ab":
            model = noisy_model(use_ema=fold == "b")
            logger = trajstore.Logger(path, period=2, group=fold, resume=True)
            results.append(
                (len(fit(model, *callbacks, logger, epochs=epochs)), model.get_weights())
            )
        return results

    with pytest.raises(KeyboardInterrupt):
        script(5, raising(keras, KeyboardInterrupt, at_epoch=3))
    first, again, longer = script(5), script(5), script(6)
    assert [[count for count, _ in one] for one in (first, again, longer)] == [
        [3, 5],
        [0, 0],
        [1, 1],
    ]
    arrays.assert_same_list(again[1][1], first[1][1])
    arrays.assert_same_list(longer[0][1], fit(noisy_model(), epochs=6)[-1])
    assert trajstore.Trajectory(path, group="a").frames == ["0", "2", "4", "5", "6"]


def test_fit_that_stopped_early_is_complete(path, new_process):
    for expected in (2, 0):
        new_process()
        stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=1)
        model = small_model(keras, "sgd")
        assert len(fit(model, stop, trajstore.Logger(path, resume=True), epochs=9)) == expected


@pytest.mark.full
def test_kept_states_serve_load_and_are_bound_to_their_archive(path):
    seen = fit(noisy_model(), trajstore.Logger(path, resume=True, keep_states=3), epochs=5)
    with trajstore.Trajectory(path) as run:
        arrays.assert_same_list(fit(run.load("3", state=True), epochs=2)[-1], seen[-1])
        with pytest.raises(NotFoundError, match="nearest that has is '3'"):
            run.load("1", state=True)
    path.unlink()
    assert len(fit(noisy_model(), trajstore.Logger(path, resume=True), epochs=2)) == 2
    assert len(list(path.parent.iterdir())) == 2 + 3  # the first may only have been renamed


@pytest.mark.parametrize(
    ("options", "having"),
    [
        ({}, []),
        ({"state": "last"}, ["4"]),
        ({"state": "last", "when": "post_batch", "period": 8}, ["16"]),
        ({"state": "all"}, ["0", "1", "2", "3", "4"]),
        ({"state": 3}, ["0", "3"]),
    ],
    ids=str,
)
@pytest.mark.full
def test_which_frames_have_state(path, options, having):
    seen = fit(noisy_model(), trajstore.Logger(path, **options), epochs=4)
    truth = fit(noisy_model(), epochs=5)
    arrays.assert_same_list(seen[-1], truth[3])
    with trajstore.Trajectory(path) as run:
        assert [frame.label for frame in run if frame.state] == having
        assert len(run[-1]) == len(run.diff(0, -1)) == 8
        for label in having[-1:]:
            model = run.restore(noisy_model(), label, state=True)
            arrays.assert_same_list(fit(model, epochs=1)[0], truth[run[label].step // 4])
        if len(having) > 1:
            assert run.diff(0, having[-1], state=True)["optimizer/iteration"].max_abs >= 12
        if not having:
            with pytest.raises(NotFoundError, match="No frame has any"):
                run.restore(noisy_model(), state=True)


@pytest.mark.full
def test_loss_scale_and_a_custom_loop(path):
    def scaled():
        model = noisy_model()
        optimizer = keras.optimizers.Adam(0.01)
        model.compile(keras.optimizers.LossScaleOptimizer(optimizer, 4.0, 3), "mse")
        return model

    model = scaled()
    with trajstore.Trajectory(path, "w", tolerance=0.1) as run:
        for _ in range(7):
            model.train_on_batch(X, Y)
        run.append(model, state=True)
        loaded = run.load(state=True)
        assert run[0].exact and float(loaded.optimizer.dynamic_scale) == 16
    arrays.assert_same_list(fit(loaded)[-1], fit(model)[-1])


@pytest.mark.full  # gives no warning with the Keras that Python 3.10 gets
def test_part_that_cannot_be_serialized_costs_one_warning(path):
    class Opaque:
        __name__ = "opaque"

        def __call__(self, truth, guess):
            return keras.ops.abs(truth - guess)

    model = small_model(keras, keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)))
    model.compile(
        model.optimizer, "mse", metrics=[Opaque()], weighted_metrics=["mae"], loss_weights=[2.0]
    )
    with pytest.warns(TrajstoreWarning, match="the model's metrics") as warned:
        fit(model, trajstore.Logger(path))
    assert sum(one.category is TrajstoreWarning for one in warned) == 1
    loaded = trajstore.Trajectory(path).load()
    scores, expected = (m.evaluate(X, Y, verbose=0, return_dict=True) for m in (loaded, model))
    assert scores == {name: expected[name] for name in ("loss", "mae")}
    assert len(fit(loaded)) == 3


def test_branch_records_its_parent_and_stands_on_it(path, capsys):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(9000), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    fit(model, trajstore.Logger(path))
    with trajstore.Trajectory(path) as run:
        parent, model, size = run["2"], run.load("2"), path.stat().st_size
    fit(model, trajstore.Logger(path, group="retry", parent=parent), epochs=0)
    assert path.stat().st_size - size < 20_000
    fit(model, trajstore.Logger(path, group="retry", parent=parent), epochs=2)
    with trajstore.Trajectory(path) as run, trajstore.Trajectory(path, group="retry") as retry:
        assert (run.frames, retry.frames) == (["0", "1", "2", "3"], ["2", "3", "4"])
        assert (run.groups["retry"].parent, retry[0].parent) == ((None, "2"), "2")
        assert run.diff("3", retry["3"]).changed == 0 < run.diff("3", retry["4"]).changed
        with pytest.raises(UsageError, match="did not branch from '1'"):
            trajstore.Trajectory(path, "a", "retry", parent=run["1"])
        with pytest.warns(TrajstoreWarning, match="not those of its parent"):
            fit(model, trajstore.Logger(path, group="deeper", parent=retry["3"]), epochs=0)
    assert main(["info", str(path)]) == 0
    tree = "(unnamed): 4 frames\n  retry: 3 frames, from frame '2'\n    deeper: 1 frame"
    assert tree in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"log_spaced": 2, "when": "post_batch"}, [0, 1, 4, 10, 32, 40]),
        ({"seconds": 3600}, [0, 10]),
        ({"seconds": 1e-9, "period": 4}, [0, 4, 8, 10]),
        ({"policy": lambda count, metrics: count % 7 == 0 and "loss" in metrics}, [0, 7, 10]),
    ],
)
def test_policies(path, options, expected):
    fit(small_model(keras), trajstore.Logger(path, **options), epochs=10)
    assert trajstore.Trajectory(path).frames == list(map(str, expected))


def test_best_so_far_is_remembered_across_fits(path):
    scores, model = iter([5, 3, 4, 9, 3.5, np.nan, 2, 9]), small_model(keras)
    score = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: logs.update(err=next(scores))
    )
    for _ in range(2):
        fit(model, score, trajstore.Logger(path, monitor="err"), epochs=4)
    assert trajstore.Trajectory(path).frames == ["0", "1", "2", "4", "7", "8"]


def test_include_exclude_and_metadata(path):
    logger = trajstore.Logger(
        path, include="dense*", exclude=["*/bias"], metadata={"a": np.int8(1)}
    )
    fit(small_model(keras), logger, epochs=1)
    with trajstore.Trajectory(path) as run:
        assert (list(run[-1]), run.metadata) == (["dense/kernel", "dense_1/kernel"], {"a": 1})
    with pytest.raises(UsageError, match="leave none"):
        fit(small_model(keras), trajstore.Logger(path, include="typo", append=False))


def test_resumable_fit_after_a_plain_one_trains(path):
    model = small_model(keras)
    fit(model, trajstore.Logger(path), epochs=2)
    assert len(fit(model, trajstore.Logger(path, resume=True), epochs=2)) == 2
    assert [view.frames for view in trajstore.Trajectory(path).fits] == [
        ["0", "1", "2"],
        ["3", "4"],
    ]


@pytest.mark.full
def test_more_epochs_go_on_from_before_the_averaging_with_the_whole_history(path, new_process):
    fit(noisy_model(use_ema=True), trajstore.Logger(path, resume=True), epochs=2)
    new_process()
    model, straight = noisy_model(use_ema=True), noisy_model(use_ema=True)
    fit(model, trajstore.Logger(path, resume=True), epochs=4)
    fit(straight, epochs=4)
    arrays.assert_same_list(model.get_weights(), straight.get_weights())
    assert model.history.history == straight.history.history


@pytest.mark.full
def test_model_with_optimizers_of_its_own_resumes_exactly(path, new_process):
    import tensorflow as tf

    class Pair(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.left, self.right = keras.layers.Dense(2), keras.layers.Dense(1)

        def compile(self):
            super().compile()
            self._first, self.others = keras.optimizers.Adam(0.1), {"a": keras.optimizers.Adam(0.2)}

        def train_step(self, data):
            for layer, optimizer in ((self.left, self._first), (self.right, self.others["a"])):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self.right(self.left(data[0])) - data[1]) ** 2)
                optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
            return {"loss": loss}

    def train(epochs, *callbacks):
        new_process()
        keras.utils.set_random_seed(0)
        model = Pair()
        model.compile()
        return fit(model, *callbacks, epochs=epochs)[-1]

    train(2, trajstore.Logger(path, resume=True))
    arrays.assert_same_list(train(4, trajstore.Logger(path, resume=True)), train(4))
    assert trajstore.Trajectory(path)[-1].step == 16


def test_loaded_model_has_its_frames_learning_rate(path):
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch, _: 0.5 / 2**epoch)
    fit(small_model(keras), schedule, trajstore.Logger(path))
    assert float(trajstore.Trajectory(path).load("2").optimizer.learning_rate) == 0.25
