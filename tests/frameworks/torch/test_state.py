"""Optimizers, schedulers, scalers and generators, and whatever `State` marks."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import trajstore
from tests.support import golden, processes
from tests.support.same import assert_same, state_of
from trajstore.errors import ModelError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def sequence(optimizer):
    both = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 2])]
    return lr_scheduler.SequentialLR(optimizer, both, [2])


def training(kind, schedule=None, width=2):
    model = nn.Sequential(nn.Conv2d(2, width, 2), nn.Flatten())
    if getattr(kind, "keywords", {}).get("fused"):  # whose slots must be laid out likewise
        model.to(memory_format=torch.channels_last)
    parts = {"model": model, "optimizer": kind(model.parameters())}
    parts["scheduler"] = (schedule or partial(lr_scheduler.StepLR, step_size=2))(parts["optimizer"])
    parts["scaler"] = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
    parts["generators"] = [
        torch.Generator().manual_seed(random.getrandbits(32)),
        *(np.random.default_rng(), np.random.RandomState(), random.Random()),
    ]
    return parts


def step(parts):
    first, *others = parts["generators"]
    x = torch.randn(3, 2, 2, 2, generator=first) + sum(one.random() for one in others)

    def closure():
        parts["optimizer"].zero_grad()
        (loss := parts["model"](x).square().mean()).backward()
        return loss

    if isinstance(parts["optimizer"], optim.LBFGS):
        parts["optimizer"].step(closure)
    else:
        parts["optimizer"].zero_grad()
        parts["scaler"].scale(parts["model"](x).square().mean()).backward()
        parts["scaler"].step(parts["optimizer"]), parts["scaler"].update()
    is_plateau = isinstance(parts["scheduler"], lr_scheduler.ReduceLROnPlateau)
    parts["scheduler"].step(*[1.0] if is_plateau else [])


@pytest.mark.parametrize(
    ("kind", "schedule"),
    [
        (partial(optim.SGD, lr=0.1, momentum=0.9), sequence),
        (lambda all_: optim.AdamW(all_, torch.tensor(0.01)), None),
        (
            partial(optim.AdamW, fused=True),
            partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=9),
        ),
        (partial(optim.LBFGS, max_iter=3), None),
        (optim.Adafactor, partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: 0.9**n)),
        (optim.NAdam, partial(lr_scheduler.ReduceLROnPlateau, patience=1)),
        (optim.RMSprop, partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1)),
        (optim.Adagrad, partial(optim.swa_utils.SWALR, swa_lr=0.1)),
    ],
)
def test_training_goes_on_as_if_unbroken(stored, kind, schedule):
    unbroken = training(kind, schedule)
    for _ in range(3):
        step(unbroken)
    run = stored(unbroken)
    assert list(run[0]) == ["model/0.weight", "model/0.bias"]
    assert_same(run[0].tree("torch")["optimizer"], unbroken["optimizer"].state_dict())
    resumed = run.restore(training(kind, schedule))
    for _ in range(3):
        step(unbroken), step(resumed)
        for name in ("model", "optimizer", "scheduler", "scaler"):
            assert_same(resumed[name].state_dict(), unbroken[name].state_dict())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ((optim.Adam,), "AdamW in the frame, Adam in the target"),
        ((optim.AdamW, None, 3), r"parameter 0 has shape \(2, 2, 2, 2\) in the frame, \(3,"),
        ((lambda all_: optim.AdamW([next(all_)]),), r"groups of \[2\] parameters, not \[1\]"),
        ((optim.AdamW, lr_scheduler.LinearLR), "StepLR in the frame, LinearLR in the target"),
    ],
)
def test_another_class_or_shape_is_refused_before_anything_changes(stored, steps, other, message):
    source, target = training(optim.AdamW), training(*other)
    for _ in range(steps):
        step(source)
    before = state_of(target["model"])
    with pytest.raises(ModelError, match=message):
        stored(source).restore(target)
    assert_same(target["model"].state_dict(), before)
    assert not target["optimizer"].state


def test_an_optimizers_state_dict_goes_into_an_optimizer(stored):
    step(source := training(optim.Adam))
    run = stored({"optimizer": trajstore.State(source["optimizer"].state_dict())})
    found = run.restore(training(optim.Adam)["optimizer"], part="optimizer")
    assert_same(found.state_dict(), source["optimizer"].state_dict())


def test_format_1_refuses_another_optimizer_and_has_a_tree():
    run, parts = (
        trajstore.Trajectory(processes.ROOT / "tests/golden/features-1/torch.tar"),
        golden.torch_parts(),
    )
    optimizer, weights = parts["optimizer"], list(parts["model"].parameters())
    for other in (optim.RMSprop(weights), type(optimizer)([torch.zeros(7) for _ in weights])):
        with pytest.raises(ModelError, match=r"another optimizer|has shape"):
            run.restore(parts | {"optimizer": other})
    found = run[-1].tree("torch")
    run.restore(parts)
    assert_same(found["model"], dict(parts["model"].state_dict()))
    assert_same(found["optimizer"]["state"], optimizer.state_dict()["state"])


def test_state_is_exact_and_no_weight(path):
    def source(seed):
        drawn = np.random.default_rng(seed).normal(size=(2, 5000))
        return {"w": drawn[0], "more": trajstore.State({"m": drawn[1], "ema": nn.Linear(2, 2)})}

    with trajstore.Trajectory(path, "w", tolerance=0.1) as run:
        run.append(source(0), epoch=np.int64(3), step=torch.tensor(40.0))
        run.append(source(1))
        run.append({"w": source(2)["w"]}, state=True)
        run.append({"w": source(3)["w"]})
        assert [frame.exact for frame in run] == [True, True, True, False]
        assert (run[0].epoch, run[0].step, run[1].step) == (3, 40, None)
        assert list(run[0].state) == ["more/m", "more/ema/weight", "more/ema/bias"]
        assert list(run.diff(0, 1)) == list(run.stats().names) == list(run[:2].average().tree())
        for target in (source(9), source(9) | {"more": source(9)["more"].value}):
            assert_same(run.restore(target, 0)["more"]["m"], source(0)["more"].value["m"])
        assert_same(run.restore({"w": np.zeros(5000)}, 0)["w"], source(0)["w"])
        with pytest.raises(ModelError, match="Not in the target: 'more/ema/weight'"):
            run.restore({"w": np.zeros(5000), "more": trajstore.State({"m": np.zeros(5000)})}, 0)
