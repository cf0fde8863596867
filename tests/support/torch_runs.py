"""Training scripts as users write them, for a process of their own.

`outcome` runs one, on one rank or several, and gives what each rank ended with.
"""

import json
import os
import random
import signal
import socket
import sys
import warnings
from unittest import mock

import numpy as np
import torch
import xxhash
from torch import nn
from torch.distributed import fsdp
from torch.utils import data

import trajstore
from tests.support import processes

ARCHIVE = "run.tar"
SAMPLES = 24
DEVICE = os.environ.get("TRAJSTORE_TEST_DEVICE", "cpu")  # of the runs that have one process


class Options(dict):
    __getattr__ = dict.get


class Noisy(data.Dataset):
    """It draws from every global random state, as augmentation does."""

    def __init__(self, seed=0):
        self.x = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return SAMPLES

    def __getitem__(self, at):
        noise = random.random() + np.random.rand() + torch.rand(4)
        return self.x[at] + noise / 10, self.x[at].sum(0, keepdim=True)


class Stream(data.IterableDataset):
    def __iter__(self):
        yield from ((x, x.sum(0, keepdim=True)) for x in Noisy().x)


def network(norm=nn.BatchNorm1d):
    layers = nn.Linear(4, 8), norm(8), nn.Dropout(0.3), nn.Linear(8, 1)
    return nn.Sequential(*layers)


def device_for(options):
    return "cpu" if options.ranks else DEVICE


def rank():
    return int(os.environ.get("RANK", 0))


class Clock:
    """Counts the batches that are trained on, and kills the process before one of them."""

    def __init__(self, options):
        self.batches, self._options = 0, options

    def tick(self):
        if self.batches == self._options.kill:
            if not rank() and not self._options.abruptly:
                trajstore.Trajectory(ARCHIVE).close()  # which waits for the writer
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.batches += 1


def loader(options):
    generator = torch.Generator().manual_seed(5) if options.generator else None
    if options.stream:
        return data.DataLoader(Stream(), 4)
    workers = options.workers or 0
    return data.DataLoader(Noisy(), 4, shuffle=True, num_workers=workers, generator=generator)


def subset(size):
    return data.Subset(Noisy(), torch.randperm(SAMPLES)[:size].tolist())


def own(options, clock):
    if options.ranks:
        torch.distributed.init_process_group("gloo")
    plain = network().to(device_for(options), getattr(torch, options.dtype or "float32"))
    model = nn.parallel.DistributedDataParallel(plain) if options.ranks else plain
    model = torch.compile(model, backend="eager") if options.compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
    scaler = torch.amp.GradScaler(device_for(options), growth_interval=2, enabled=not options.dtype)
    generator, progress = torch.Generator().manual_seed(rank()), {"best": np.inf, "losses": []}
    batches = data.DataLoader(Noisy(), 4, True, generator=generator)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    parts |= {"generator": generator, "progress": trajstore.State(progress)}
    with trajstore.Recorder(ARCHIVE, parts, resume=True, **options.ours or {}) as recorder:
        torch.rand(1)
        for _ in recorder.range(5):
            for number, (x, y) in enumerate(batches, 1):
                clock.tick()
                loss = (model(x.to(plain[0].weight)) - y.to(plain[0].weight.device)).square().mean()
                scaler.scale(loss).backward()
                if number % 2 == 0:
                    scaler.step(optimizer), scaler.update(), scheduler.step(), optimizer.zero_grad()
            progress["losses"].append(loss.item())
            progress["best"] = min(progress["best"], loss.item())
            recorder.log({"loss": loss})
    return plain, None if rank() else progress


def lightning(options, clock):
    import lightning
    import torchmetrics

    class Model(lightning.LightningModule):
        def __init__(self, rate=0.05):
            super().__init__()
            self.save_hyperparameters()
            self.net = network(nn.BatchNorm1d if options.sharded is None else nn.LayerNorm)
            self.error = torchmetrics.MeanAbsoluteError()
            if options.stock:
                self.backbone = self.net[:2]
            if options.compiled:
                self.net = torch.compile(self.net, backend="eager")

        def configure_model(self):
            if options.sharded == "fsdp2":
                fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, number):
            clock.tick()
            out = self.net(batch[0])
            self.log("loss", loss := (out - batch[1]).square().mean(), on_epoch=True)
            self.error(out, batch[1])
            self.log("error", self.error, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, number):
            self.log("val_loss", (self.net(batch[0]) - batch[1]).square().mean(), sync_dist=True)

        def train_dataloader(self):
            return data.DataLoader(subset(16), 4, True) if options.subsets else loader(options)

        def val_dataloader(self):
            return data.DataLoader(subset(12) if options.subsets else Noisy(1), 12)

        def configure_optimizers(self):
            trained = (one for one in self.parameters() if one.requires_grad)
            optimizer = torch.optim.AdamW(trained, self.hparams.rate)
            if options.stock:
                return optimizer
            schedulers = torch.optim.lr_scheduler
            plateau = schedulers.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1)
            return [optimizer], [
                {
                    "scheduler": plateau,
                    "monitor": "loss_epoch" if options.ranks is None else "val_loss",
                },
                {"scheduler": schedulers.ExponentialLR(optimizer, 0.97), "interval": "step"},
            ]

    callbacks = [trajstore.lightning.Callback(ARCHIVE, **options.ours or {})]
    if options.patience:
        stopping = lightning.pytorch.callbacks.EarlyStopping("val_loss", 100, options.patience)
        callbacks.append(stopping)
    if options.stock:
        stock = lightning.pytorch.callbacks
        callbacks += {
            "unfreezing": [
                stock.BackboneFinetuning(1),
                stock.GradientAccumulationScheduler({1: 2}),
            ],
            "averaging": [stock.EMAWeightAveraging(decay=0.7)],
        }[options.stock]
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    settings = {"max_epochs": 5, "enable_checkpointing": False, **quiet, **(options.theirs or {})}
    settings |= {"accelerator": device_for(options), "devices": options.ranks or 1}
    if options.ranks:
        settings["strategy"] = "ddp"
    if options.sharded == "fsdp2":
        settings["strategy"] = lightning.pytorch.strategies.ModelParallelStrategy(options.ranks, 1)
    if options.sharded == "fsdp1":

        class OnCpus(lightning.pytorch.strategies.FSDPStrategy):
            """Lightning allows its own class on GPUs only."""

            def _setup_model(self, model):
                with mock.patch.object(fsdp, "FullyShardedDataParallel", OnCpu):
                    return super()._setup_model(model)

        class OnCpu(fsdp.FullyShardedDataParallel):
            def __new__(cls, **given):
                return cls.__base__(**given | {"device_id": torch.device("cpu")})

        settings["strategy"] = OnCpus(auto_wrap_policy={nn.Linear}, process_group_backend="gloo")
    trainer, model = (
        lightning.Trainer(callbacks=[] if options.bare else callbacks, **settings),
        Model(),
    )
    trainer.fit(model, ckpt_path=trajstore.lightning.checkpoint(ARCHIVE, options.frame))
    model = trainer.strategy.model if options.sharded == "fsdp1" else model
    return model, [trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]]


def transformers(options, clock):
    import transformers

    sizes = {
        "hidden_size": options.width or 8,
        "intermediate_size": 8,
        "max_position_embeddings": 8,
    }
    config = transformers.BertConfig(
        vocab_size=20, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    plain = transformers.BertForMaskedLM(config)
    if options.sharded is not None:
        torch.manual_seed(0)
        shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
        plain = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=20, **shape, **sizes)
        )
    if options.sharded == "fsdp2":
        from transformers.distributed import DistributedConfig

        plain.save_pretrained(f"base-{rank()}")
        spread = DistributedConfig(fsdp_size=options.ranks)
        plain = type(plain).from_pretrained(f"base-{rank()}", distributed_config=spread)
    if options.peft:
        import peft

        targets = ["query", "value", "q_proj"]
        lora = peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=targets)
        plain = peft.get_peft_model(plain, lora)
    rows = list(torch.randint(20, (SAMPLES, 8), generator=torch.Generator().manual_seed(0)))

    def mask(batch):
        labels = torch.stack(batch)
        return {
            "input_ids": labels * (torch.rand(labels.shape) > random.random() / 2),
            "labels": labels,
        }

    class Trainer(transformers.Trainer):
        def training_step(self, *arguments):
            clock.tick()
            return super().training_step(*arguments)

    callbacks = (
        [] if options.bare else [trajstore.transformers.Callback(ARCHIVE, **options.ours or {})]
    )
    if options.patience:
        callbacks.append(transformers.EarlyStoppingCallback(options.patience, 100))
    settings = {"num_train_epochs": 3, "learning_rate": 0.01, "per_device_train_batch_size": 4}
    settings |= {
        "save_strategy": "no",
        "eval_strategy": "steps",
        "eval_steps": 2,
        "logging_steps": 4,
    }
    settings |= {
        "use_cpu": device_for(options) == "cpu",
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }
    settings |= {"report_to": "none"}
    settings |= {"metric_for_best_model": "loss", "label_names": ["labels"]}
    settings |= {"ddp_backend": "gloo"} if options.ranks else {}
    arguments = transformers.TrainingArguments("out", **settings | (options.theirs or {}))
    if options.sharded == "by its arguments":  # Accelerate shards only what it takes for GPUs
        arguments.distributed_state.distributed_type = sys.modules[
            "accelerate"
        ].DistributedType.MULTI_GPU
        arguments.distributed_state.device = torch.device("cpu")
    model = torch.compile(plain, backend="eager") if options.compiled else plain
    trainer = Trainer(model, arguments, mask, rows, rows[:4], callbacks=callbacks)
    trainer.train(trajstore.transformers.checkpoint(ARCHIVE, options.frame))
    logged = [
        (row["step"], row.get("loss"), row.get("eval_loss")) for row in trainer.state.log_history
    ]
    plain = trainer.model if options.sharded == "by its arguments" else plain
    return plain, [trainer.state.global_step, [one for one in logged if one[1] or one[2]]]


def digest(weights):
    found = xxhash.xxh3_64()
    for tensor in weights.values():
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        found.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    return found.hexdigest()


def _train(number, options, port):
    if options.ranks:
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=str(options.ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    if DEVICE != "cpu":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed((options.seed or 0) + number)
    if keep := (options.ours or {}).get("keep"):
        options.ours["keep"] = trajstore.Keep(**keep)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", trajstore.errors.TrajstoreWarning)
        model, rest = globals()[options.script](options, clock := Clock(options))
    assert not {"tensorflow", "keras"} & set(sys.modules)
    ours = [str(one.message) for one in warned if "trajstore" in one.category.__module__]
    found = {"ends": [digest(model.state_dict()), rest], "batches": clock.batches, "warned": ours}
    with open(f"outcome-{number}.json", "w") as file:
        json.dump(found, file)


def outcome(folder, script, **options):
    """Rank 0's, with the others' under "others". None if it was killed."""
    folder.mkdir(exist_ok=True)
    given = json.dumps(options | {"script": script})
    warm = "trainers" if DEVICE == "cpu" else None  # CUDA does not survive a fork
    done = processes.python("-m", __name__, given, cwd=folder, keras=warm, check=False)
    if "kill" in options:
        assert done.returncode == -signal.SIGKILL or "SIGKILL" in done.stderr, done.stderr
        return None
    assert done.returncode == 0, done.stderr
    first, *others = (json.loads(one.read_text()) for one in sorted(folder.glob("outcome-*")))
    return Options(first, others=others)


def stored(folder):
    """Each frame's label, step, metrics and weights."""
    with trajstore.Trajectory(folder / ARCHIVE) as run:
        return [
            (
                (frame.label, frame.epoch, frame.step, frame.fit),
                {k: v for k, v in frame.metrics.items() if not k.endswith(("time", "second"))},
                frame._stored.info.digests[-1],
            )
            for frame in run
        ]


if __name__ == "__main__":
    chosen = Options(json.loads(sys.argv[1]))
    if chosen.ranks:
        with socket.create_server(("127.0.0.1", 0)) as free:
            free_port = str(free.getsockname()[1])
        torch.multiprocessing.start_processes(
            _train, (chosen, free_port), chosen.ranks, start_method="fork"
        )
    else:
        _train(0, chosen, None)
