"""A run that is killed and run again ends like an unbroken one, and has the same history."""

import pytest

from tests.support.torch_runs import outcome, stored

BY_STEP = {"when": "post_batch", "period": 2}
BY_EPOCH = {"when": "post_epoch"}
ACCUMULATING = {"accumulate_grad_batches": 4}
# An epoch has six batches on one rank. Each kill comes before so many batches of its own process.
CASES = {
    "own": ("own", {}, [0, 8, 13]),
    "own, bfloat16 and compiled": ("own", {"dtype": "bfloat16", "compiled": True}, [14]),
    "own, two ranks": ("own", {"ranks": 2, "ours": {"seconds": 1e-9}}, [14]),
    "own, thinned and lossy": ("own", {"ours": {"period": 2, "tolerance": 0.1}}, [20]),
    "lightning": ("lightning", {}, [3, 8, 13]),
    "lightning, bfloat16": ("lightning", {"theirs": {"precision": "bf16-mixed"}}, [14]),
    "lightning, by max_steps": ("lightning", {"theirs": {"max_steps": 20}}, [6, 12]),
    "lightning, early stopping": ("lightning", {"patience": 3}, [14]),
    "lightning, compiled": ("lightning", {"compiled": True, "theirs": ACCUMULATING}, [14]),
    "lightning, two ranks": ("lightning", {"ranks": 2}, [7]),
    "lightning, two ranks, by step": ("lightning", {"ranks": 2, "ours": BY_STEP}, [5]),
    "lightning, by step": ("lightning", {"ours": BY_STEP, "generator": True}, [3, 4, 5]),
    "lightning, workers": ("lightning", {"ours": BY_STEP, "workers": 1}, [3, 7]),
    "lightning, stream": ("lightning", {"ours": BY_STEP, "stream": True}, [3, 7]),
    "lightning, accumulating": (
        "lightning",
        {"ours": BY_STEP | {"period": 1}, "theirs": ACCUMULATING},
        [5, 7],
    ),
    "lightning, evaluating within epochs": (
        "lightning",
        {
            "ours": BY_STEP,
            "theirs": {"val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1},
        },
        [3, 4, 5],
    ),
    "lightning, random subsets": (
        "lightning",
        {"ours": BY_STEP, "subsets": True, "theirs": {"reload_dataloaders_every_n_epochs": 2}},
        [5, 7],
    ),
    "lightning, unfreezing": ("lightning", {"ours": BY_STEP, "stock": "unfreezing"}, [15]),
    "lightning, averaging": ("lightning", {"stock": "averaging"}, [14]),
    "trainer": ("transformers", {}, [0, 1, 4, 1, 3]),
    "trainer, by epoch": (
        "transformers",
        {"ours": BY_EPOCH, "theirs": {"eval_strategy": "epoch"}},
        [8],
    ),
    "trainer, bfloat16 and accumulating": (
        "transformers",
        {"theirs": {"bf16": True, "gradient_accumulation_steps": 4, "warmup_steps": 2}},
        [5, 3],
    ),
    "trainer, plateau": (
        "transformers",
        {
            "ours": {"period": 2},
            "theirs": {
                "lr_scheduler_type": "reduce_lr_on_plateau",
                "lr_scheduler_kwargs": {"patience": 1, "mode": "max"},
            },
        },
        [5, 5],
    ),
    "trainer, early stopping": ("transformers", {"patience": 4, "ours": {"period": 2}}, [7]),
    "trainer, by max_steps": (
        "transformers",
        {"theirs": {"max_steps": 9}, "ours": {"period": 4}},
        [5],
    ),
    "trainer, workers": (
        "transformers",
        {"theirs": {"dataloader_num_workers": 1, "eval_steps": 9}},
        [10],
    ),
    "trainer, PEFT": ("transformers", {"peft": True, "width": 32, "ours": {"tolerance": 0.1}}, [9]),
    "trainer, compiled": (
        "transformers",
        {"theirs": {"torch_compile_backend": "eager", "max_steps": 5, "eval_steps": 9}},
        [3],
    ),
    "trainer, two ranks": ("transformers", {"ranks": 2}, [4]),
}


# Their epochs end on odd steps, so both runs warn that the frames miss an evaluation.
MISSING_EVALUATIONS = [CASES["lightning, unfreezing"], CASES["lightning, two ranks, by step"]]


@pytest.mark.parametrize(("script", "options", "kills"), CASES.values(), ids=CASES)
def test_it_ends_like_an_unbroken_run(tmp_path, script, options, kills):
    unbroken = outcome(tmp_path / "a", script, **options)
    for batches in kills:
        outcome(tmp_path / "b", script, kill=batches, **options)
    resumed = outcome(tmp_path / "b", script, **options)
    assert 0 < resumed.batches < unbroken.batches
    expected = [True, True] if (script, options, kills) in MISSING_EVALUATIONS else []
    assert ["has no evaluation" in one for one in unbroken.warned + resumed.warned] == expected
    assert resumed.ends == unbroken.ends
    assert [one["ends"] for one in resumed.others] == [one["ends"] for one in unbroken.others]
    assert stored(tmp_path / "b") == stored(tmp_path / "a")
    assert len(list((tmp_path / "b").glob("run.tar.state-*"))) == 1
    assert not list((tmp_path / "b").glob("**/checkpoint*"))
    if "ranks" not in options and "compiled" not in options:
        again = outcome(tmp_path / "b", script, **options)
        assert (again.batches, again.ends, again.warned) == (0, unbroken.ends, [])
        assert stored(tmp_path / "b") == stored(tmp_path / "a")


@pytest.mark.parametrize("script", ["own", "lightning", "transformers"])
def test_a_kill_in_the_middle_of_writing(tmp_path, script):
    for batches in (6, 7):
        outcome(tmp_path / "b", script, kill=batches, abruptly=True)
    assert outcome(tmp_path / "b", script).ends == outcome(tmp_path / "a", script).ends
    assert stored(tmp_path / "b") == stored(tmp_path / "a")


@pytest.mark.parametrize("script", ["lightning", "transformers"])
def test_the_callback_does_not_change_the_training(tmp_path, script):
    logged = outcome(tmp_path / "a", script, ours=BY_STEP)
    assert logged.ends == outcome(tmp_path / "b", script, bare=True).ends


@pytest.mark.parametrize(("script", "frame"), [("lightning", "2"), ("transformers", "8")])
def test_going_back_to_a_frame_that_has_state(tmp_path, script, frame):
    first = outcome(tmp_path, script, ours={"state": "all"})
    before = stored(tmp_path)
    again = outcome(tmp_path, script, ours={"state": "all"}, frame=frame, seed=1)
    assert again.ends == first.ends and f"those of frame '{frame}'" in again.warned[0]
    after = stored(tmp_path)
    assert after[: len(before)] == before and after[-1][0][0] == f"{before[-1][0][0]}.2"


def test_a_fit_that_was_cut_short_goes_on_within_its_epoch(tmp_path):
    outcome(tmp_path / "b", "lightning", theirs={"max_steps": 8})
    longer = (outcome(tmp_path / one, "lightning", theirs={"max_steps": 20}).ends for one in "ab")
    assert next(longer) == next(longer)


def test_a_trainer_resumes_a_plain_models_run_compiled(tmp_path):
    options = {"theirs": {"max_steps": 4, "eval_steps": 9}}
    outcome(tmp_path / "b", "transformers", kill=2, **options)
    resumed = outcome(tmp_path / "b", "transformers", compiled=True, **options)
    assert resumed.ends == outcome(tmp_path / "a", "transformers", **options).ends
