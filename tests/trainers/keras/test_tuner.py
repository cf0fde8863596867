import keras_tuner
import optuna
import pytest

import trajstore
from tests.support.training import X, Y, small_model
from trajstore.errors import UsageError


@pytest.mark.filterwarnings("ignore:.*the history jumps")
@pytest.mark.parametrize(("group", "executions"), [(trajstore.AUTO, 2), (None, 1)])
def test_restarted_search_scores_like_an_unbroken_one(
    tmp_path, keras, new_process, group, executions
):
    def build(hp):
        keras.utils.set_random_seed(0)
        optimizer = keras.optimizers.Adam(hp.Choice("rate", [1e-4, 1e-2, 1e-1]))
        return small_model(keras, optimizer, run_eagerly=True)

    def search(name, epochs_allowed=99):
        new_process()
        begun = []

        def count(epoch, logs):
            if len(begun) == epochs_allowed:
                raise KeyboardInterrupt
            begun.append(epoch)

        tuner = keras_tuner.RandomSearch(
            build, "val_loss", 3, seed=1, directory=tmp_path / name, executions_per_trial=executions
        )
        logger = trajstore.Logger(tmp_path / f"{name}.tar", group=group, resume=True)
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=count), logger]
        tuner.search(X, Y, epochs=3, validation_data=(X, Y), verbose=0, callbacks=callbacks)
        trials = tuner.oracle.trials.items()
        return {
            f"trial_{n}": (t.hyperparameters.values, t.score, t.best_step) for n, t in trials
        }, begun

    expected, whole = search("straight")
    with pytest.raises(KeyboardInterrupt):
        search("broken", 6 * executions - 1)  # in the second trial's last epoch
    found, rest = search("broken")
    assert found == expected and rest == whole[6 * executions - 1 :]
    for name, (values, *_) in expected.items() if group else ():
        for execution in (name, f"{name}.1"):
            run = trajstore.Trajectory(tmp_path / "broken.tar", group=execution)
            assert (run.frames, run.group_metadata) == (list("0123"), values)


def test_outside_a_trial_auto_is_the_unnamed_group_and_replaces_nothing(path):
    with trajstore.Trajectory(path, "a", trajstore.AUTO) as run:
        assert run.group is None
    with pytest.raises(UsageError, match="would replace all trials"):
        trajstore.Trajectory(path, "w", trajstore.AUTO)


def test_each_optuna_trial_gets_a_group(path, keras):
    logger = trajstore.Logger(path, group=trajstore.AUTO, resume=True)

    def objective(trial):
        optimizer = keras.optimizers.SGD(trial.suggest_float("rate", 0.001, 0.1))
        model = small_model(keras, optimizer, run_eagerly=True)
        return model.fit(X, Y, epochs=2, verbose=0, callbacks=[logger]).history["loss"][-1]

    study = optuna.create_study()
    study.optimize(objective, n_trials=2)
    for trial in study.trials:
        with trajstore.Trajectory(path, group=f"trial_{trial.number}") as run:
            assert (run.frames, run.group_metadata) == ([*"012"], trial.params)
            assert run[-1].metrics["loss"] == trial.value
