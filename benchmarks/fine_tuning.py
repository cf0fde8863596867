"""Fine-tuning distilgpt2: what a base that is kept elsewhere saves, and LoRA beside Trainer."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trajstore
from benchmarks import peaks
from benchmarks.common import Setup, Table, seconds, size_of

MODEL = "distilbert/distilgpt2"
# The learning rate, the steps between two frames, and the frames.
RUNS = {"small_steps": (1e-6, 1, 17), "sft": (2e-5, 4, 13)}
_LORA_STEPS, _LORA_PERIOD = 8, 4


def measure(setup: Setup) -> Iterator[Table]:
    if not setup.quick:  # which downloads nothing
        yield _with_a_base(setup)
        yield _lora(setup)


def texts(count: int, seed: int, file: str = "argparse.py") -> Any:
    import torch
    from transformers import AutoTokenizer

    source = Path(sysconfig.get_path("stdlib"), file).read_text()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(source).input_ids)
    starts = torch.randint(len(tokens) - 64, (count, 1), generator=torch.manual_seed(seed))
    return tokens[starts + torch.arange(64)]


def frames_of(rate: float, steps: int, count: int, seed: int) -> Iterator[dict[str, Any]]:
    """Yield float32 masters rounded to bfloat16, beginning with the published model."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
    for step, batch in enumerate(texts(2 * steps * count, seed).split(2)):
        if step % steps == 0:
            yield {name: one.detach().bfloat16() for name, one in model.named_parameters()}
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _with_a_base(setup: Setup) -> Table:
    table = Table("base", "Full fine-tuning in bfloat16", plotted=False)
    for name, settings in RUNS.items():
        frames = list(frames_of(*settings, setup.seed))
        raw = sum(one.nbytes for frame in frames for one in frame.values())
        for way, base in (("whole", None), ("with base=", MODEL)):
            path = setup.scratch / f"{name}.tar"

            def write(path: Path = path, base: str | None = base, frames: Any = frames) -> None:
                with trajstore.Trajectory(path, "w", base=base) as run:
                    for frame in frames:
                        run.append(frame)

            def read(path: Path = path) -> None:
                with trajstore.Trajectory(path) as run:
                    dict(run[-1].items())

            table.add(f"{way}: writing, ms a frame", name, 1e3 * seconds(write, 2) / len(frames))
            table.add(f"{way}: reading the last frame, ms", name, 1e3 * seconds(read, 2))
            table.add(f"{way}: raw bytes over stored bytes", name, raw / size_of(path))
    return table


def train_lora(folder: Path, seed: int, way: str) -> None:
    import peft
    import transformers

    batches = texts(2 * _LORA_STEPS, seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=_LORA_STEPS,
        per_device_train_batch_size=2,
        save_strategy="steps" if way == "Trainer" else "no",
        save_steps=_LORA_PERIOD,
        use_cpu=True,
        disable_tqdm=True,
    )
    base: Any = False if way == "base=False" else None
    ours = trajstore.transformers.Callback(folder / "run.tar", _LORA_PERIOD, base=base)
    rows = [{"input_ids": one, "labels": one} for one in batches]
    folder.mkdir(exist_ok=True)
    trainer = transformers.Trainer(
        model, arguments, None, rows, callbacks=[] if way == "Trainer" else [ours]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def _lora(setup: Setup) -> Table:
    table = Table("lora", f"LoRA, {_LORA_STEPS} steps, saved every {_LORA_PERIOD}", plotted=False)
    for number, way in enumerate(("Trainer", "trajstore", "base=False")):
        folder = setup.scratch / str(number)
        use = peaks.in_a_new_process(train_lora, folder, setup.seed, way)
        table.add("disk, MB", way, size_of(folder) / 1e6)
        table.add("the process's peak memory, MB", way, use.peak / 1e6)
        resumed_from = f"{folder}/checkpoint-{_LORA_STEPS}"
        if way != "Trainer":
            resumed_from = str(trajstore.transformers.checkpoint(folder / "run.tar"))
        table.add("the checkpoint to resume from, MB", way, size_of(Path(resumed_from)) / 1e6)
    for row, figures in list(table.rows.items()):
        for way, value in figures.items():
            table.add(
                f"{row.removesuffix(', MB')}, over Trainer's", way, value / figures["Trainer"]
            )
    return table
