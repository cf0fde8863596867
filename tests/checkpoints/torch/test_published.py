"""Histories on the Hub, through the real client."""

import json
import subprocess
import sys
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from werkzeug import Response

import trajstore
from tests.support import hub, processes
from trajstore import errors
from trajstore._checkpoints.importing import hub as importing
from trajstore._checkpoints.importing import revisions
from trajstore._cli import main

SOURCE, STEPS = f"hf://{hub.REPOSITORY}", (0, 1, 2, 10, 100, 1000)


def in_shards(step):
    parts = {f"model-0000{n}-of-00002.safetensors": f"layers.{n}.weight" for n in (1, 2)}
    files = {
        file: safetensors.numpy.save({name: np.full(4, step, "f4")}) for file, name in parts.items()
    }
    index = json.dumps({"weight_map": {name: file for file, name in parts.items()}})
    return files | {"model.safetensors.index.json": index.encode(), "config.json": b"{}"}


@pytest.fixture
def served(monkeypatch, tmp_path):
    with hub.serving() as found:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", found.url)
        files = found.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(importing, "_WAITS", (0, 0))
        found.branches |= {f"step{step}": in_shards(step) for step in sorted(STEPS, key=str)}
        yield found


def stored(path):
    with trajstore.Trajectory(path) as run:
        return [int(frame["layers.1.weight"][0]) for frame in run]


def test_branches_become_one_history_with_one_revision_on_disk(path, served, capsys):
    (own := path.with_name("run.tar.download")).write_text("mine")
    on_disk = []
    served.fault = lambda _: on_disk.append(len(list(path.parent.glob("*.download-*/*"))))
    assert main(["import", SOURCE, str(path), "--revisions", "step*"]) == 0
    assert "added 6 frames" in capsys.readouterr().out and stored(path) == list(STEPS)
    assert max(on_disk) == 1 and sorted(path.parent.iterdir()) == [path, own]
    with trajstore.Trajectory(path) as run:
        assert [(one.label, one.step) for one in run] == [(str(one), one) for one in STEPS]
        assert run["10"].metadata["commit"] == served.commit_of("step10")
    served.requests.clear()
    assert len(trajstore.import_checkpoints(SOURCE, path, revisions="step*").already_there) == 6
    assert len(served.requests) == 1
    served.branches["step10"] = in_shards(11)
    with pytest.raises(errors.UsageError, match="frame '10' with other weights"):
        trajstore.import_checkpoints(SOURCE, path, revisions="step*")


@pytest.mark.parametrize(
    ("options", "steps"), [({"every": 4}, [0, 100, 1000]), ({"log_spaced": 3}, [0, 1, 1000])]
)
def test_some_revisions_and_some_tensors(path, served, options, steps):
    report = trajstore.import_checkpoints(
        SOURCE, path, revisions="step*", include="*.1.*", **options
    )
    assert stored(path) == steps and list(trajstore.Trajectory(path)[0]) == ["layers.1.weight"]
    assert "`include`" in report.left_out[-1]
    assert not any("00002-of" in where for _, where in served.requests)
    with pytest.raises(errors.UsageError, match="another choice of tensors"):
        trajstore.import_checkpoints(SOURCE, path, revisions="step*")


@pytest.mark.parametrize("where", ["/refs", "/tree/", "/resolve/"])
def test_it_goes_on_after_a_429(path, served, where):
    refusals = [Response(status=429, headers={"Retry-After": "0"})]
    served.fault = lambda request: where in request.path and refusals and refusals.pop()
    trajstore.import_checkpoints(SOURCE, path, revisions=["step1", "step2"])
    assert not refusals and stored(path) == [1, 2]


def test_it_goes_on_after_a_kill(path, served):
    reached, released = threading.Event(), threading.Event()

    def hang(request):
        if served.commit_of("step10") in request.path and "00002-of" in request.path:
            reached.set(), released.wait()

    served.fault = hang
    command = [sys.executable, "-m", "trajstore", "import", SOURCE, path, "--revisions=step*"]
    own = {"HF_ENDPOINT": served.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    with subprocess.Popen(command, env=processes.environment() | own) as process:
        assert reached.wait(60)
        process.kill()
    released.set()
    assert stored(path) == [0, 1, 2] and list(path.parent.glob("*.download-*"))
    assert trajstore.import_checkpoints(SOURCE, path, revisions="step*").added == [
        "10",
        "100",
        "1000",
    ]
    assert stored(path) == list(STEPS) and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (SOURCE, {"revisions": "stp*"}, "no branch or tag matches"),
        (SOURCE, {"revisions": "*"}, "no step in their names: 'main'"),
        ("hf://lab/other", {}, "hf://lab/other"),
        (SOURCE, {"revisions": "step*", "every": 0}, "every"),
        (".", {"revisions": "step*"}, "for a source such as"),
    ],
)
def test_a_mistake_leaves_no_archive(path, served, source, options, words):
    with pytest.raises(errors.TrajstoreError, match=words):
        trajstore.import_checkpoints(source, path, **options)
    assert not path.exists()


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("step10k step500 step1.5k", [500, 1500, 10_000]),
        ("step-1M-2T step-50K-105b", [50_000, 1_000_000]),
        ("step_1_000 step_500", [500, 1000]),
    ],
)
def test_steps_as_people_write_them(names, steps):
    found = revisions.matching("", dict.fromkeys(names.split(), ""), ["*"])
    assert [one.step for one in found] == steps


def test_other_runs_and_older_revisions_are_told_from_the_archives(path, served):
    served.branches |= {"sft-step5": in_shards(5)}
    trajstore.import_checkpoints(SOURCE, path, revisions="step10")
    for pattern in ("*step*", "sft*"):
        with pytest.raises(errors.UsageError, match="different runs"):
            trajstore.import_checkpoints(SOURCE, path, revisions=pattern)
    with pytest.warns(errors.TrajstoreWarning, match="'step1' is older"):
        trajstore.import_checkpoints(SOURCE, path, revisions="step1")


def test_stages_are_ordered_and_siblings_are_refused():
    names = [
        "stage2-ingredient1-step5-tokens1B",
        "stage1-step101000-tokens424B",
        "stage1-step9-tokens1B",
    ]
    found = revisions.matching("", dict.fromkeys(names, ""), ["*"])
    assert [one.label for one in found] == ["9", "101000", "stage2-step5"]
    with pytest.raises(errors.UsageError, match="different runs"):
        revisions.matching("", dict.fromkeys([*names, "stage2-ingredient2-step7"], ""), ["*"])


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_replay_evaluates_each_revision(path, served, tmp_path, file):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.GPTNeoXConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    tokens, losses = torch.arange(9)[None], []
    for step in (1, 2):
        (model := transformers.GPTNeoXForCausalLM(config).eval()).save_pretrained(tmp_path / "m")
        torch.save(model.state_dict(), tmp_path / "m" / "pytorch_model.bin")
        own = {name: (tmp_path / "m" / name).read_bytes() for name in ("config.json", file)}
        served.branches[f"step{step}"] = own
        losses.append(model(tokens, labels=tokens).loss.item())
    trajstore.import_checkpoints(SOURCE, path, revisions="step[12]")
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with trajstore.Trajectory(path) as run:
        assert [
            one(tokens, labels=tokens).loss.item() for _, one in run.replay(model=model)
        ] == losses


def test_the_doctor_names_repeats_and_mixtures(path, served):
    steps = np.random.default_rng(0).normal(0, 0.002, (30, 2, 100)).astype("f4")
    sound = [{"a": a, "b": b, "frozen": steps[0, 0]} for a, b in 0.02 + steps.cumsum(0)]
    sound = [one | {"target": steps[2 * at // 3, 1]} for at, one in enumerate(sound)]
    wrong = {
        9: sound[4],
        14: sound[14] | {"a": sound[18]["a"]},
        24: sound[24] | {"b": sound[23]["b"]},
    }
    for group, changes in (("sound", {}), ("wrong", wrong)):
        for step, frame in enumerate(sound):
            data = safetensors.numpy.save(changes.get(step, frame))
            served.branches[f"iter{step}"] = {"model.safetensors": data}
        trajstore.import_checkpoints(SOURCE, path, group=group, revisions="iter*")
    assert not trajstore.Trajectory(path, group="sound").doctor()
    found = trajstore.Trajectory(path, group="wrong").doctor()
    expected = [("repeat", "9", None), ("mixed", "18", "a"), ("mixed", "24", "b")]
    assert [(one.kind, one.frame, one.tensor) for one in found] == expected
    assert "frame '4'" in found[0].message and "frame '14'" in found[1].message


def test_going_on_from_a_restored_frame_is_no_finding(path):
    random, source = np.random.default_rng(0), {"w": np.ones(500)}
    with trajstore.Trajectory(path, "w") as run:
        for at in range(20):
            source["w"] += random.normal(0, 0.002, 500)
            if at in (12, 19):
                run.restore(source, 5)
            run.append(source)
        assert not run.doctor()
