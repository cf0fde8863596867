"""Lightning, Trainer and a PyTorch loop never take one run for another."""

import contextlib
import copy
import os

import lightning
import numpy as np
import optuna
import pytest
import torch
import transformers
from torch import nn
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import trajstore
from tests.support import plain_runs
from tests.support.same import assert_same
from trajstore._trainers.setups import settings
from trajstore.errors import InexactResumeWarning, TrajstoreWarning, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
LOOPS = ["own", "lightning", "transformers"]
ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Net(lightning.LightningModule):
    def __init__(self, rate, bend):
        super().__init__()
        self.layers, self.rates = nn.Sequential(nn.Linear(4, 8), bend(), nn.Linear(8, 1)), [rate]

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), *self.rates)


class Script:
    """One training script for each kind of loop, as the README has it."""

    def __init__(self, kind, path):
        self.kind, self.path = kind, path

    def __call__(
        self,
        epochs,
        rate=0.01,
        seed=0,
        rows=ROWS,
        size=4,
        bend=nn.ReLU,
        base=None,
        resumes=True,
        **ours,
    ):
        torch.seed() if seed is None else torch.manual_seed(seed)
        self.model = Net(rate, bend)
        if base is not None:
            self.model.layers[0].weight.data.fill_(base)
        self.start = copy.deepcopy(self.model.state_dict())
        examples = [{"x": x, "labels": x[:1]} for x in rows]
        getattr(self, self.kind)(epochs, rate, examples, size, resumes, ours)
        return self.model.state_dict()

    def _checkpoint(self, resumes, ours):
        package = getattr(trajstore, self.kind)
        return package.checkpoint(self.path, group=ours.get("group")) if resumes else None

    def own(self, epochs, rate, examples, size, resumes, ours):
        loader, optimizer = StatefulDataLoader(examples, size), self.model.configure_optimizers()
        parts = {"model": self.model, "optimizer": optimizer, "loader": loader}
        with trajstore.Recorder(self.path, parts, resume=resumes, **ours) as recorder:
            for _ in recorder.range(epochs):
                for batch in loader:
                    self.model.training_step(batch).backward()
                    optimizer.step(), optimizer.zero_grad()
                recorder.log()

    def lightning(self, epochs, rate, examples, size, resumes, ours):
        quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
        callbacks = [trajstore.lightning.Callback(self.path, **ours)]
        trainer = lightning.Trainer(
            max_epochs=epochs, callbacks=callbacks, **dict.fromkeys(quiet, False)
        )
        loader = data.DataLoader(examples, size)
        trainer.fit(self.model, loader, ckpt_path=self._checkpoint(resumes, ours))

    def transformers(self, epochs, rate, examples, size, resumes, ours):
        arguments = arguments_of(
            num_train_epochs=epochs, learning_rate=rate, per_device_train_batch_size=size
        )
        callbacks = [trajstore.transformers.Callback(self.path, when="post_epoch", **ours)]
        trainer = transformers.Trainer(self.model, arguments, None, examples, callbacks=callbacks)
        trainer.train(self._checkpoint(resumes, ours))


def arguments_of(**options):
    fixed = {"save_strategy": "no", "lr_scheduler_type": "constant", "report_to": "none"}
    return transformers.TrainingArguments("out", use_cpu=True, disable_tqdm=True, **fixed | options)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=LOOPS)
def script(request, path):
    return Script(request.param, path)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"rate": 0.5}, "was 0.01 and is 0.5, which the stored state would undo"),
        ({"bend": nn.Tanh}, r"activation in .* was \['ReLU'\] and is \['Tanh'\]"),
        ({"rows": ROWS[:8]}, "the length of the training data was 16 and is 8"),
        ({"rows": -ROWS}, "the training data has other values"),
    ],
    ids=["rate", "model", "length", "values"],
)
def test_another_run_is_refused_before_anything_changes(script, new_process, change, said):
    script(1)
    new_process()
    before = plain_runs.contents(script.path.parent)
    with pytest.raises(UsageError, match=f"frame '1' is of another run: .*{said}.*`group`"):
        script(2, **change)
    assert_same(script.model.state_dict(), script.start)
    assert plain_runs.contents(script.path.parent) == before
    assert_same(script(2), Script(script.kind, "unbroken.tar")(2))


@pytest.mark.parametrize("script", ["own", "lightning"], indirect=True)
def test_other_loaded_weights_are_refused_in_a_seeded_script(script, new_process):
    script(1, base=0.1)
    new_process()
    with pytest.raises(UsageError, match="starts from other weights"):
        script(2, base=0.2)


def test_the_next_fold_is_refused_or_becomes_a_run_of_its_own(script):
    first = script(1, seed=None)
    with pytest.raises(UsageError, match="another model has just trained"):
        script(1, seed=None)
    assert_same(script.model.state_dict(), script.start)
    second = script(1, seed=None, resumes=False)
    for group, end in (("earlier-1", first), (None, second)):
        with trajstore.Trajectory(script.path, group=group) as run:
            assert run.frames == ["0", "1"]
            assert_same(run.restore(Net(0.01, nn.ReLU)).state_dict(), end)


def test_an_unseeded_script_resumes_even_with_another_split(script, new_process):
    script(1, seed=None)
    new_process()
    script(2, seed=None)
    new_process()
    with pytest.warns(InexactResumeWarning, match="the training data has other values"):
        script(3, seed=None, rows=ROWS.flip(0))
    assert trajstore.Trajectory(script.path).frames == [*"0123"]


def test_a_seeded_script_resumes_with_a_split_that_is_not_seeded(script, new_process):
    splits = (ROWS[np.random.default_rng(seed).permutation(16)[:12]] for seed in (0, 1))
    script(1, rows=next(splits))
    new_process()
    with pytest.warns(InexactResumeWarning, match="the training data has other values"):
        script(2, rows=next(splits))


def test_an_unseeded_script_gets_past_a_finished_stage(script, new_process):
    script(1, seed=None, group="first"), script(1, seed=None, group="second")
    new_process()
    with pytest.warns(TrajstoreWarning, match="skipped, since the script went on to a later"):
        script(1, seed=None, group="first", rows=ROWS.flip(0))
    with pytest.raises(UsageError, match=r"is finished, but .* without a seed"):
        script(1, seed=None, group="second", rows=ROWS.flip(0))


@pytest.mark.parametrize("start", ["loaded", "frozen", "xavier", "with a frozen copy"])
def test_an_unseeded_script_is_refused_only_for_weights_that_it_loads(path, new_process, start):
    def script():
        new_process()
        torch.seed()
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8))
        parts = {"model": model}
        if start == "loaded":
            model.load_state_dict({k: torch.randn_like(v) for k, v in model.state_dict().items()})
        elif start == "frozen":
            model[0].requires_grad_(False)
        elif start == "xavier":
            nn.init.xavier_normal_(model[0].weight)
        else:
            parts["average"] = copy.deepcopy(model).requires_grad_(False)
        with trajstore.Recorder(path, parts, resume=True) as recorder:
            return [recorder.log() for _ in recorder.range(1)]

    assert len(script()) == 1
    if start == "loaded":
        with pytest.raises(UsageError, match="starts from other weights"):
            script()
    else:
        assert script() == []


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"size": 2}, "batch_size was 4 and is 2"),
        ({"warmup": 2}, "num_warmup_steps was 1 and is 2"),
        ({"shuffle": False}, "samplers was .*RandomSampler.* and is .*SequentialSampler"),
    ],
)
def test_a_loops_loader_and_schedule_are_compared(path, new_process, change, said):
    def script(size=4, warmup=1, shuffle=True):
        new_process()
        optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters())
        parts = {"model": model, "optimizer": optimizer}
        parts["schedule"] = transformers.get_linear_schedule_with_warmup(optimizer, warmup, 3)
        parts["loader"] = StatefulDataLoader(ROWS, size, shuffle)
        with trajstore.Recorder(path, parts, resume=True) as recorder:
            for _ in recorder.range(1):
                recorder.log()

    script(), script()
    with pytest.raises(UsageError, match=said):
        script(**change)


def test_a_rate_matters_whatever_else_its_name_says():
    names = ["drop_path_rate", "token_dropout", "log_lr", "log_every", "data_path", "max_epochs"]
    assert list(filter(settings.matters, names)) == names[:3]


def test_a_run_without_a_group_leaves_a_named_one_alone(script):
    script(1, group="a")
    assert_same(script(2, rate=0.1), Script(script.kind, "alone.tar")(2, rate=0.1))


@pytest.mark.parametrize("script", ["lightning", "transformers"], indirect=True)
def test_another_batch_size_is_recorded_but_not_given_a_finished_run(script, new_process):
    script(1)
    new_process()
    with pytest.raises(UsageError, match=r"is finished, but .*batch_size was 4 and is 2"):
        script(1, size=2)
    with pytest.warns(InexactResumeWarning, match="batch_size was 4 and is 2|was to go on at"):
        script(3, size=2)
    recorded = [one.metadata.get("changed_on_resume") for one in trajstore.Trajectory(script.path)]
    assert recorded[:2] == [None, None] and [*recorded[-1].values()] == [2]


def test_each_optuna_trial_gets_a_group(script):
    def objective(trial):
        script(1, trial.suggest_float("rate", 0.001, 0.1), group=trajstore.AUTO)
        return 0.0

    (study := optuna.create_study()).optimize(objective, 2)
    rates = {name: one.metadata["rate"] for name, one in trajstore.groups(script.path).items()}
    assert rates == {f"trial_{one.number}": one.params["rate"] for one in study.trials}


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_attention_heads=1, **sizes)
    return transformers.LlamaForCausalLM(config)


TOKENS = [{"input_ids": row, "labels": row} for row in torch.arange(64).reshape(16, 4) % 13]


def test_each_trial_of_trainers_own_search_gets_a_group(path):
    callback = trajstore.transformers.Callback(path, 2, group=trajstore.AUTO)
    arguments, rates = arguments_of(max_steps=2, eval_strategy="steps", eval_steps=2), [0.1, 1e-5]
    options = {"model_init": lambda: llama(0), "callbacks": [callback]}
    trainer = transformers.Trainer(None, arguments, None, TOKENS, TOKENS, **options)
    space = {"n_trials": 2, "backend": "optuna"}
    best = trainer.hyperparameter_search(lambda one: {"learning_rate": rates[one.number]}, **space)
    winner = trajstore.compare(path, "eval_loss").ranked()[0]
    assert winner.group == f"trial_{best.run_id}"
    assert winner.hyperparameters["training_arguments.learning_rate"] == rates[int(best.run_id)]


@pytest.mark.parametrize("with_adapter", [False, True])
def test_a_base_model_is_known_by_its_weights_and_not_its_name(path, new_process, with_adapter):
    import peft

    def train(folder, steps):
        new_process()
        torch.seed()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model = peft.get_peft_model(model, peft.LoraConfig(r=1)) if with_adapter else model
        callbacks = [trajstore.transformers.Callback(path)]
        trainer = transformers.Trainer(
            model, arguments_of(max_steps=steps), None, TOKENS, callbacks=callbacks
        )
        trainer.train(trajstore.transformers.checkpoint(path))

    llama(0).save_pretrained("base")
    train("base", 1)
    os.rename("base", "moved")
    llama(1).save_pretrained("base")
    with pytest.raises(UsageError, match="starts from other weights"):
        train("base", 2)
    train("moved", 2)
    assert trajstore.Trajectory(path).frames == [*"012"]


def test_a_loops_own_decay_is_no_change_but_a_schedulers_setting_is(path, new_process):
    def parts_of(gamma=0.5):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        by_hand, scheduled = (torch.optim.SGD([one], 0.1) for one in model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(scheduled, 1, gamma)
        return {"model": model, "by_hand": by_hand, "scheduled": scheduled, "scheduler": scheduler}

    def train(parts, epochs, stop=None):
        with (
            contextlib.suppress(KeyboardInterrupt),
            trajstore.Recorder(path, parts, resume=True) as recorder,
        ):
            for epoch in recorder.range(epochs):
                parts["by_hand"].param_groups[0]["lr"] /= 2
                parts["scheduled"].step(), parts["scheduler"].step()
                if epoch == stop:
                    raise KeyboardInterrupt
                recorder.log()

    train(parts := parts_of(), 3, stop=1)
    train(parts, 2)  # the cell is run again after Ctrl-C
    parts["by_hand"].param_groups[0]["lr"] = 0.7
    with pytest.raises(UsageError, match=r"by_hand lr was 0.1 and is 0.7"):
        train(parts, 3)
    new_process()
    with pytest.raises(UsageError, match=r"scheduler gamma was 0.5 and is 0.9"):
        train(parts_of(0.9), 3)
    train(parts := parts_of(), 3)
    assert parts["by_hand"].param_groups[0]["lr"] == 0.1 / 8


def test_a_sketch_reads_what_a_dataset_holds_and_never_calls_it():
    import datasets

    from trajstore._trainers.setups.data import sketch

    class Files(data.Dataset):
        def __init__(self, folder, names):
            self.paths = [f"/{folder}/{name}.png" for name in names]

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, at):
            raise AssertionError

    assert sketch(Files("a", "xy")) == sketch(Files("b", "xy")) != sketch(Files("a", "xz"))
    whole = data.TensorDataset(ROWS, ROWS[:, 0])
    folds = [sketch(data.DataLoader(data.Subset(whole, range(at, at + 8)))) for at in (0, 0, 8)]
    assert folds[0] == folds[1] and set(folds[0]["examples"]).isdisjoint(folds[2]["examples"])
    tables = [datasets.Dataset.from_dict({"text": [text] * 3}) for text in "aab"]
    tables[1].set_transform(lambda batch: 1 / 0)
    assert sketch(tables[0]) == sketch(tables[1]) != sketch(tables[2])
