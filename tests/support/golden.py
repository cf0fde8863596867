"""What the golden archives' makers and their tests share."""

import hashlib
import json

import trajstore
from tests.support import training

ARCHIVES = ["resume.tar", "torch.tar", "history.tar", "classic.zip"]
LOOPS = ["alone.tar", "sharded.tar", "segments.tar", "imported.tar"]
FIELDS = ["label", "time", "metrics", "metadata", "epoch", "step", "fit", "parent", "tolerance"]


def contents(path, group=None):
    """All that an archive holds, as JSON. `group` is any one that it has."""
    with trajstore.Trajectory(path, group=group) as run:
        groups = run.groups
        paths = [one.getPath() for one in run.handle.getRecordTypes() if one.getName() == "loss"]
        found = {
            "metadata": run.metadata,
            "attachments": {name: data.decode() for name, data in run.attachments.items()},
            "records": paths,
        }
    for name, group in groups.items():
        with trajstore.Trajectory(path, group=name) as run:
            best = run["best"].label if "best" in run else None
            found[f"group {name}"] = [group.parent, best, *map(_frame, run)]
    return json.loads(json.dumps(found))


def _frame(frame):
    tensors = [
        (name, str(array.dtype), array.shape, array.tolist())
        for role in (frame, frame.extras, frame.state)
        for name, array in role.items()
    ]
    digest = hashlib.sha256(repr(tensors).encode()).hexdigest()[:16]
    return [*(getattr(frame, name) for name in FIELDS), digest]


def bits(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def torch_parts():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}


def torch_step(parts):
    import torch

    parts["optimizer"].zero_grad()
    parts["model"](torch.arange(12.0).reshape(3, 4).sin()).pow(3).sum().backward()
    parts["optimizer"].step()


def two_fits(keras, path, stop_at=None):
    """Their histories, and how many batches were trained on."""
    keras.utils.set_random_seed(0)
    model, histories, batches = training.small_model(keras), [], []

    def count(batch, logs):
        if len(batches) == stop_at:
            logger.close()
            raise KeyboardInterrupt
        batches.append(batch)

    for epochs in (1, 3):
        logger = trajstore.Logger(path, period=3, when="post_batch", resume=True)
        slower = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
        counter = keras.callbacks.LambdaCallback(on_train_batch_begin=count)
        training.fit(model, counter, slower, logger, epochs=epochs)
        histories.append(model.history.history)
    return histories, len(batches)


def loop(path, steps, way=None):
    """The losses of the steps that were still to do."""
    from tests.support import ranks

    net = ranks.model(width=4)
    net.norm.requires_grad_(False)
    parts = {"model": ranks.shard(net, way), "optimizer": ranks.adam(net)}
    losses = []
    with trajstore.Recorder(path, parts, resume=True) as recorder:
        for step in recorder.range(steps):
            losses.append(ranks.train(net, parts["optimizer"], step))
            recorder.log({"loss": losses[-1]})
    return losses
