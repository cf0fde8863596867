"""Loops as people write them end bit for bit like an unbroken run."""

import copy
import itertools

import accelerate
import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import trajstore
from tests.support import small_trainers
from tests.support.same import assert_same
from trajstore.errors import InexactResumeWarning, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
ROWS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_exact(script, stops):
    """`script` takes an archive, and where to be interrupted or None."""
    for stop in stops:
        with pytest.raises(KeyboardInterrupt):
            script("broken.tar", stop)
    assert_same(script("broken.tar", None), script("unbroken.tar", None))


def interrupt_if(condition):
    if condition:
        raise KeyboardInterrupt


def loop(path, stop, loader, *, by_step, in_parts=True, prepare=lambda *all_: all_):
    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
    model, optimizer, loader = prepare(model, torch.optim.AdamW(model.parameters(), 0.1), loader)
    parts = {"model": model, "optimizer": optimizer} | ({"loader": loader} if in_parts else {})
    endless = itertools.chain.from_iterable(itertools.repeat(loader))
    with trajstore.Recorder(path, parts, resume=True) as recorder:
        for count in recorder.range(10 if by_step else 4):
            for batch in [next(endless)] if by_step else loader:
                model(batch).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
                interrupt_if(count == stop)
            recorder.log()
    return model.state_dict()


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_stateful_data_loader(by_step, shuffle):
    def script(path, stop):
        torch.manual_seed(0)
        return loop(path, stop, StatefulDataLoader(ROWS, 4, shuffle), by_step=by_step)

    assert_exact(script, [0, 2, 3, 7] if by_step else [0, 1, 3])


def accelerated(by_step, in_parts, **configuration):
    def script(path, stop):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()
        torch.manual_seed(0)
        options = accelerate.DataLoaderConfiguration(**configuration)
        prepare = accelerate.Accelerator(cpu=True, dataloader_config=options).prepare
        loader = data.DataLoader(ROWS, 4, shuffle=True)
        return loop(path, stop, loader, by_step=by_step, in_parts=in_parts, prepare=prepare)

    return script


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("seedable", [False, True])
@pytest.mark.parametrize("stateful", [False, True])
def test_accelerate(in_parts, seedable, stateful):
    options = {"use_seedable_sampler": seedable, "use_stateful_dataloader": stateful}
    assert_exact(accelerated(False, in_parts, **options), [0, 1, 3])


@pytest.mark.parametrize("in_parts", [False, True])
def test_accelerate_by_step(in_parts):
    options = {"use_seedable_sampler": True, "use_stateful_dataloader": True}
    assert_exact(accelerated(True, in_parts, **options), [0, 2, 3, 7])


@pytest.mark.parametrize("given", ["use_seedable_sampler", "use_stateful_dataloader"])
def test_accelerate_within_an_epoch_says_what_it_lacks(given):
    script = accelerated(True, False, **{given: True})
    with pytest.raises(KeyboardInterrupt):
        script("run.tar", 4)
    with pytest.warns(InexactResumeWarning, match="middle of an epoch.*use_stateful_dataloader"):
        script("run.tar", None)


def test_a_sampler_that_forgets_its_order_is_named():
    def script(stop):
        loader = StatefulDataLoader(ROWS, 4, sampler=data.WeightedRandomSampler([1] * 12, 12))
        loop("run.tar", stop, loader, by_step=True)

    with pytest.raises(KeyboardInterrupt):
        script(4)
    with pytest.warns(InexactResumeWarning, match="whose order its sampler does not keep"):
        script(None)


def test_persistent_workers_are_named():
    def script(stop):
        loader = StatefulDataLoader(ROWS, 12, num_workers=1, persistent_workers=True)
        loop("run.tar", stop, loader, by_step=False)

    with pytest.raises(KeyboardInterrupt):
        script(3)
    with pytest.warns(InexactResumeWarning, match="persistent workers"):
        script(None)


@pytest.mark.parametrize("kind", [torch.optim.NAdam, transformers.optimization.Adafactor])
@pytest.mark.parametrize("trainer", ["own", "lightning", "transformers"])
def test_float32_slots_of_bfloat16_weights(kind, trainer):
    class Net(lightning.LightningModule):
        def __init__(self, stop):
            super().__init__()
            self.layer, self.stops, self.steps = (
                nn.Linear(64, 64).bfloat16(),
                [stop],
                iter(range(99)),
            )

        def forward(self, x):
            interrupt_if(next(self.steps) in self.stops)
            return {"loss": self.layer(x.repeat(1, 16).bfloat16()).float().square().mean()}

        def training_step(self, batch):
            return self(batch)["loss"]

        def configure_optimizers(self):
            return kind(self.parameters())

    def script(path, stop):
        torch.manual_seed(0)
        optimizer = (model := Net(stop)).configure_optimizers()
        if trainer == "own":
            with trajstore.Recorder(path, {"m": model, "o": optimizer}, resume=True) as recorder:
                for _ in recorder.range(9):
                    model.training_step(ROWS).backward()
                    optimizer.step(), optimizer.zero_grad(), recorder.log()
        elif trainer == "lightning":
            fit(model, path, data.DataLoader(ROWS, 4), max_epochs=3)
        else:
            options = {"save_strategy": "no", "disable_tqdm": True, "lr_scheduler_type": "constant"}
            arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=9, **options)
            # Adafactor has no rate to schedule.
            schedule = (
                transformers.optimization.AdafactorSchedule(optimizer)
                if "Adaf" in kind.__name__
                else None
            )
            given = {
                "callbacks": [trajstore.transformers.Callback(path)],
                "optimizers": (optimizer, schedule),
            }
            made = transformers.Trainer(model, arguments, None, [{"x": x} for x in ROWS], **given)
            made.train(trajstore.transformers.checkpoint(path))
        return model.state_dict()

    assert_exact(script, [3])


def fit(model, path, loader, *callbacks, **options):
    quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
    callbacks = [*callbacks, trajstore.lightning.Callback(path, when="post_batch")]
    trainer = lightning.Trainer(callbacks=callbacks, **dict.fromkeys(quiet, False), **options)
    try:
        trainer.fit(model, loader, ckpt_path=trajstore.lightning.checkpoint(path))
    except SystemExit:  # which is how Lightning answers Ctrl-C
        raise KeyboardInterrupt from None


def test_slots_and_a_tensor_rate_stay_where_they_are_unless_restoring_fails(path):
    class Refusing:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise ValueError

    def stepped(steps):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01), foreach=False)
        for _ in range(steps):
            model(ROWS).sum().backward(), optimizer.step()
        return {"model": model, "optimizer": optimizer}

    def live():
        optimizer = parts["optimizer"]
        return {"lr": optimizer.param_groups[0]["lr"], **optimizer.state[parts["model"].weight]}

    stored, parts = stepped(3), stepped(1)
    captured, before = live(), copy.deepcopy(live())
    with trajstore.Trajectory(path, "w") as run:
        run.append(stored | {"z": Refusing()})
        with pytest.raises(ModelError, match="refused"):
            run.restore(parts | {"z": Refusing()})
        assert_same(live(), before)
        run.restore(parts, strict=False)
    assert all(live()[name] is tensor for name, tensor in captured.items())
    assert_same(parts["optimizer"].state_dict(), stored["optimizer"].state_dict())


def test_what_lightnings_epoch_hooks_set_holds_within_an_epoch():
    class Net(lightning.LightningModule):
        def __init__(self, stop):
            super().__init__()
            self.layer, self.stops, self.share = nn.Linear(4, 1), [stop], 0.0

        def on_train_epoch_start(self):
            self.share += 0.5
            self.mask, self.seen = torch.rand(4), []
            self.layer.weight.data *= 0.9
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

        def training_step(self, x):
            interrupt_if(self.global_step in self.stops)
            self.seen.append(x)
            return self.share * self.gain * self.layer(x * self.mask).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    class Gain(lightning.Callback):
        def on_train_epoch_start(self, trainer, model):
            model.gain = torch.tensor(trainer.current_epoch + 1.0)

    def script(path, stop):
        torch.manual_seed(0)
        fit(model := Net(stop), path, data.DataLoader(ROWS, 4, True), Gain(), max_epochs=4)
        return model.state_dict()

    assert_exact(script, [1, 4, 5, 6, 10])


def test_a_lightning_module_with_its_own_state_dict():
    class Net(lightning.LightningModule):
        def __init__(self, stop):
            super().__init__()
            self.base, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)
            self.strict_loading, self.stops = False, [stop]

        def state_dict(self):
            return {k: one for k, one in super().state_dict().items() if k.startswith("head")}

        def training_step(self, x):
            interrupt_if(self.global_step in self.stops)
            return self.head(self.base(x)).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), 0.1)

    def script(path, stop):
        torch.manual_seed(0)
        fit(model := Net(stop), path, data.DataLoader(ROWS, 4), max_epochs=2)
        return model.state_dict()

    assert_exact(script, [4])
    with trajstore.Trajectory("broken.tar") as run:
        assert_same(run.restore(Net(None)).state_dict(), dict(run[-1].tree("torch")))


class Interrupt(transformers.TrainerCallback):
    def __init__(self, stop):
        self.stop = stop

    def on_step_begin(self, args, state, control, **given):
        interrupt_if(state.global_step == self.stop)


def save_a_model(kind, config):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"p": 0, "a": 1, "b": 2}, "p"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    marks = {"pad_token": "p", "eos_token": "p"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **marks).save_pretrained("base")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    kind(config(vocab_size=3, num_attention_heads=2, **sizes)).save_pretrained("base")


TEXTS = ["a b", "b a a", "a", "b b"] * 2
QUIETLY = {"save_strategy": "no", "report_to": "none", "use_cpu": True, "disable_tqdm": True}
QUIETLY |= {"max_steps": 6, "per_device_train_batch_size": 2, "learning_rate": 0.01}


def test_sentence_transformers_trainer_with_a_loss_that_has_weights():
    import datasets
    import sentence_transformers as package
    from sentence_transformers.sentence_transformer import losses

    save_a_model(transformers.BertModel, transformers.BertConfig)
    pairs = datasets.Dataset.from_dict({"a": TEXTS, "b": TEXTS[::-1], "label": [0, 1] * 4})

    def script(path, stop):
        torch.manual_seed(0)
        model = package.SentenceTransformer("./base", device="cpu")
        arguments = package.SentenceTransformerTrainingArguments("out", **QUIETLY)
        given = {"loss": losses.SoftmaxLoss(model, 8, 2)}
        given["callbacks"] = [Interrupt(stop), trajstore.transformers.Callback(path)]
        trainer = package.SentenceTransformerTrainer(model, arguments, pairs, **given)
        trainer.train(trajstore.transformers.checkpoint(path))
        return model.state_dict()

    assert_exact(script, [2, 5])


def test_trls_trainer_with_lora():
    import datasets
    import peft
    import trl

    save_a_model(transformers.LlamaForCausalLM, transformers.LlamaConfig)

    def script(path, stop):
        torch.manual_seed(0)
        given = {"train_dataset": datasets.Dataset.from_dict({"text": TEXTS})}
        given["callbacks"] = [Interrupt(stop), trajstore.transformers.Callback(path)]
        arguments, adapter = trl.SFTConfig("out", bf16=False, **QUIETLY), peft.LoraConfig(r=1)
        trainer = trl.SFTTrainer("./base", arguments, peft_config=adapter, **given)
        trainer.train(trajstore.transformers.checkpoint(path))
        return trainer.model.state_dict()

    assert_exact(script, [3])


def test_a_branch_of_a_loop_repeats_its_run(path):
    def train(epochs, parent=None, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
        parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}
        if parent is not None:
            with trajstore.Trajectory(path) as run:
                run.restore(parts, parent := run[parent], state=True)
        with trajstore.Recorder(path, parts, parent=parent, **options) as recorder:
            for _ in recorder.range(epochs):
                parts["optimizer"].zero_grad(), model(ROWS).square().mean().backward()
                parts["optimizer"].step(), recorder.log()
        return model.state_dict()

    assert_same(train(4, state="all"), train(2, "2", group="control"))


def test_a_branch_under_lightning_repeats_its_run(path):
    def train(checkpoint=None, **options):
        torch.manual_seed(0)
        callback = trajstore.lightning.Callback(path, **options)
        small_trainers.fit(model := small_trainers.Model(), callback, resume=checkpoint)
        return model.state_dict()

    whole, parent = train(state="all"), trajstore.Trajectory(path)["2"]
    assert_same(train(trajstore.lightning.checkpoint(path, "2"), group="b", parent=parent), whole)
    assert trajstore.Trajectory(path, group="b").frames == [*"234"]
