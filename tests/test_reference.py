"""The public interface is documented, its examples work, and docs/reference.md is current."""

import inspect
import shutil
import tempfile

import numpy as np
import pytest

import trajstore
from tests.support import reference

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("reference")]


@pytest.fixture(scope="module")
def public():
    """The public classes, functions and constants, by name."""
    return {name: thing for *_, objects in reference.chapters() for name, thing in objects.items()}


@pytest.fixture(scope="module")
def documented(public):
    """The public objects, and the methods and properties of the classes among them."""
    return public | {
        f"{name}.{member_name}": member
        for name, thing in public.items()
        for member_name, member in reference.members(thing).items()
    }


@pytest.fixture(scope="module")
def examples(documented):
    every = {name: reference.sections(thing).get("Example") for name, thing in documented.items()}
    return {name: example for name, example in every.items() if example}


def test_page_is_current():
    is_current = reference.PAGE.read_text(encoding="utf-8") == reference.page()
    assert is_current, "run `python -m tests.support.reference`"


def test_everything_public_has_a_docstring(documented):
    assert [name for name, thing in documented.items() if not reference.sections(thing)[""]] == []


def test_documented_arguments_are_those_of_the_signature(documented):
    wrong = {}
    for name, thing in documented.items():
        call = reference.signature(thing)
        described = reference.entries(reference.sections(thing).get("Args", ""))
        if differing := set(described) ^ set(call.parameters if call else ()):
            wrong[name] = sorted(differing)
    assert wrong == {}


def test_each_class_and_function_has_an_example(public, examples):
    wanted = [n for n, thing in public.items() if callable(thing) and not reference.is_error(thing)]
    assert [name for name in wanted if name not in examples] == []


def test_examples_compile(examples):
    for name, example in examples.items():
        compile(example, name, "exec")


def make_what_the_examples_take_as_given(folder):
    import keras
    import tensorflow as tf

    x, y = np.random.default_rng(0).normal(size=(2, 8, 2)).astype("float32")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, name="dense")])
    model.compile("sgd", "mse")
    (folder / "checkpoints").mkdir(parents=True)
    for archive, group in (("run.tar", None), ("sweep.tar", "fold1"), ("sweep.tar", "fold2")):
        with trajstore.Trajectory(folder / archive, "a", group) as run:
            for epoch in range(4):
                loss = float(model.train_on_batch(x, y))
                run.append(model, metrics={"loss": loss, "val_loss": loss})
                np.savez(folder / "checkpoints" / f"epoch_{epoch}.npz", *model.get_weights())
    return {"trajstore": trajstore, "np": np, "tf": tf, "model": model, "x": x, "y": y}


def needs_a_trainer(thing):
    """The recorders' examples need a training script around them, so they are only compiled."""
    module = inspect.getmodule(getattr(thing, "fget", thing)).__name__
    return module.startswith("trajstore._trainers") and not module.endswith("ray.checkpoints")


def test_examples_run(documented, examples, tmp_path, monkeypatch):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # where Ray checkpoints are left
    given = make_what_the_examples_take_as_given(tmp_path / "given")
    for name, example in examples.items():
        if not needs_a_trainer(documented[name]):
            monkeypatch.chdir(shutil.copytree(tmp_path / "given", tmp_path / name))
            with trajstore.Trajectory("run.tar") as run:
                exec(compile(example, f"the example of {name}", "exec"), given | {"run": run})
            pyplot.close("all")
