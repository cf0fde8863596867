"""The `Recorder`'s warnings about PyTorch optimizers. A warning that no test expects fails it."""

import pytest
import torch
from torch import nn

import trajstore
from trajstore.errors import TrajstoreWarning


def make():
    model = nn.Linear(4, 4)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def backward(*layers):
    nn.Sequential(*layers)(torch.randn(2, 4)).square().sum().backward()


def step(optimizer, *layers, **zeroing):
    optimizer.zero_grad(**zeroing)
    backward(*layers)
    optimizer.step()


def train(path, parts, one_pass):
    with trajstore.Recorder(path, parts, resume=True) as recorder:
        for count in recorder.range(4):
            one_pass(count)
            recorder.log()


def warns_once(message, *arguments):
    with pytest.warns(TrajstoreWarning, match=message) as warned:
        train(*arguments)
    assert len(warned) == 1


def test_a_trained_layer_outside_the_source(path):
    parts, head = make(), nn.Linear(4, 1)
    parts["optimizer"].add_param_group({"params": head.parameters()})
    message = r"trains a tensor of shape \(1, 4\) that is not in the source"
    warns_once(message, path, parts, lambda _: step(parts["optimizer"], parts["model"], head))


def test_a_second_model_outside_the_source(path):
    parts, other = make(), make()
    message = "what the Adam optimizer trains is not in the source"
    warns_once(message, path, parts, lambda _: step(other["optimizer"], other["model"]))


def test_an_optimizer_that_takes_over_later(path):
    model, first = (parts := make()).values()
    later = torch.optim.Adam(model.parameters())
    message = "the Adam optimizer is not in the source"
    warns_once(message, path, parts, lambda count: step(later if count > 1 else first, model))


def test_gradients_that_accumulate_across_a_log(path):
    model, optimizer = (parts := make()).values()

    def one_pass(_):
        backward(model)
        optimizer.step()
        optimizer.zero_grad()
        backward(model)

    warns_once("gradients from before `log` went into a step", path, parts, one_pass)


class Bundle:
    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {key: one.state_dict() for key, one in self.parts.items()}

    def load_state_dict(self, state):
        for key, one in self.parts.items():
            one.load_state_dict(state[key])


@pytest.mark.parametrize("kind", ["in place", "adversary", "probe", "frozen", "tensors", "bundle"])
def test_a_sound_loop_gets_no_warning(path, kind):
    model, optimizer = (parts := make()).values()
    other, kept = make(), []
    if kind == "frozen":
        optimizer.add_param_group({"params": other["model"].requires_grad_(False).parameters()})
    parts |= {
        "adversary": {"other": other},
        "tensors": {"model": model.state_dict()},
        "bundle": {"other": Bundle(other)},
    }.get(kind, {})

    def one_pass(_):
        step(optimizer, model, set_to_none=kind != "in place")
        if kind in ("adversary", "bundle"):  # which leaves gradients that nobody uses
            step(other["optimizer"], other["model"], model)
        if kind == "probe":
            kept.append(probe := make())
            step(probe["optimizer"], probe["model"])

    train(path, parts, one_pass)
    assert len(trajstore.Trajectory(path)) == 5


def test_two_recorders_leave_each_others_optimizer_alone(tmp_path):
    one, other = make(), make()
    with trajstore.Recorder(tmp_path / "other.tar", other, resume=True) as recorder:

        def one_pass(_):
            step(one["optimizer"], one["model"])
            step(other["optimizer"], other["model"])
            recorder.log()

        train(tmp_path / "one.tar", one, one_pass)
    assert [len(trajstore.Trajectory(found)) for found in tmp_path.glob("*.tar")] == [5, 5]
