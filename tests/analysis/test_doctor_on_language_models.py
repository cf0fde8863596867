"""The doctor on a small Llama that really learns, under each PyTorch trainer, and really breaks."""

import lightning
import numpy as np
import pytest
import torch
import transformers

import trajstore
from tests.support import small_trainers

STEPS, FAULT = 60, 45


def batches(seed, fault):
    """Counting upwards, with a few random tokens. A bad batch has nothing else."""
    random = torch.Generator().manual_seed(seed)
    rows = (torch.randint(64, (STEPS, 8, 1), generator=random) + torch.arange(16)) % 64
    noise = torch.randint(64, rows.shape, generator=random)
    is_noise = torch.rand(rows.shape, generator=random) < 0.05
    is_noise[FAULT - 1] |= fault == "bad batch"
    return torch.where(is_noise, noise, rows)


def train(path, trainer, seed, fault=None, rate=1e-2, period=1):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    net, rows = transformers.LlamaForCausalLM(config), batches(seed, fault)
    optimizer, done, passes = torch.optim.AdamW(net.parameters(), rate, weight_decay=0), [], []

    def before_step(*_):
        done.append(1)
        if len(done) == FAULT and fault == "rate":
            optimizer.param_groups[0]["lr"] = 100 * rate

    def spoil(gradient):
        passes.append(1)
        return gradient * torch.nan if len(passes) == FAULT and fault == "nan" else gradient

    net.model.norm.weight.register_hook(spoil)
    optimizer.register_step_pre_hook(before_step)
    if trainer == "own":
        with trajstore.Recorder(path, {"net": net, "o": optimizer}, period=period) as recorder:
            for batch in rows:
                (loss := net(batch, labels=batch).loss).backward()
                optimizer.step(), optimizer.zero_grad()
                recorder.log({"loss": loss, "learning_rate": optimizer.param_groups[0]["lr"]})
    elif trainer == "lightning":
        model = small_trainers.Model()
        model.net, model.configure_optimizers = net, lambda: optimizer

        def training_step(batch, *_):
            model.log("loss", loss := net(batch, labels=batch).loss)
            return loss

        model.training_step = training_step
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
        loader = torch.utils.data.DataLoader(rows, None)
        own = trajstore.lightning.Callback(path, period=period, when="post_batch")
        settings = {"max_epochs": 1, "log_every_n_steps": 1, "limit_val_batches": 0}
        lightning.Trainer(callbacks=[own], **settings, **quiet).fit(model, loader)
    else:
        settings = {"max_steps": STEPS, "save_strategy": "no", "logging_steps": 1, "use_cpu": True}
        arguments = transformers.TrainingArguments(path.parent, disable_tqdm=True, **settings)
        data = [{"input_ids": row, "labels": row} for row in rows.flatten(0, 1)]
        schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
        callbacks, optimizers = (
            [trajstore.transformers.Callback(path, period)],
            (optimizer, schedule),
        )
        made = transformers.Trainer(
            net, arguments, None, data, callbacks=callbacks, optimizers=optimizers
        )
        made._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
        made.train()
    with trajstore.Trajectory(path) as run:
        found = run.doctor()
        np.testing.assert_array_equal(found.losses, run.metrics["loss"])
    return [(one.kind, int(one.frame), one.tensor) for one in found]


TRAINERS = pytest.mark.parametrize("trainer", ["own", "lightning", "transformers"])


@TRAINERS
@pytest.mark.parametrize("rate", [1e-2, 1e-3, 5e-7])
@pytest.mark.parametrize(("seed", "period"), [(0, 1), (1, 5)])
def test_a_healthy_run_has_no_finding(path, trainer, rate, seed, period):
    assert train(path, trainer, seed, rate=rate, period=period) == []


@TRAINERS
@pytest.mark.parametrize(("seed", "period"), [(0, 1), (1, 10)])
@pytest.mark.parametrize(
    ("fault", "kind"), [("bad batch", "loss spike"), ("rate", "exploding"), ("nan", "non-finite")]
)
def test_a_fault_is_found_at_the_next_frame(path, trainer, seed, period, fault, kind):
    found = train(path, trainer, seed, fault, period=period)
    assert (kind, -(-FAULT // period) * period) in [one[:2] for one in found]
    assert found[0][1] >= FAULT
    if fault == "nan":
        (named,) = (tensor for own, _, tensor in found if own == kind)
        is_everywhere = period > 1 or trainer == "transformers"  # whose clipping spreads it at once
        assert named is None if is_everywhere else named.endswith("model.norm.weight")
