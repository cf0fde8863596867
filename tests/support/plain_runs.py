"""A training loop in plain NumPy, whose result depends on its optimizer's state."""

import numpy as np

import trajstore


def parts(seed=0, size=500, slots=None):
    weights = np.random.default_rng(seed).normal(size=size).astype("f4")
    momentum = np.zeros(slots or size, "f4")
    return {"w": weights, "optimizer": trajstore.State({"momentum": momentum})}


def step(own, epoch):
    momentum = own["optimizer"].value["momentum"]
    momentum *= 0.9
    momentum += np.random.default_rng(epoch).normal(size=momentum.size).astype("f4")
    own["w"] -= momentum[: own["w"].size]


def train(path, epochs, own=None, after_log=lambda epoch: None, **options):
    """Returns the final weights, and the epochs that were trained."""
    own, trained = own or parts(), []
    with trajstore.Recorder(path, own, **{"resume": True} | options) as recorder:
        for epoch in recorder.range(epochs):
            step(own, epoch)
            recorder.log({"loss": 1 / (epoch + 1)})
            trained.append(epoch)
            after_log(epoch)
    return own["w"], trained


def unbroken(epochs, own=None):
    own = own or parts()
    for epoch in range(epochs):
        step(own, epoch)
    return own["w"]


def assert_resumes(path, done, epochs, **options):
    weights, trained = train(path, epochs, **options)
    assert trained == list(range(done, epochs))
    np.testing.assert_array_equal(weights, unbroken(epochs))


def state_files(path):
    return sorted(one for one in path.parent.glob(f"{path.name}.state-*") if one.is_file())


def contents(folder):
    """The bytes of each file at any depth, by its relative path."""
    files = (one for one in folder.rglob("*") if one.is_file())
    return {one.relative_to(folder).as_posix(): one.read_bytes() for one in files}


def put_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
    return {name: (folder / name).read_bytes() for name in names}
