"""The large run: distilgpt2 (82 million weights), fine-tuned on Python's standard library."""

import sysconfig
from pathlib import Path

import ml_dtypes
import numpy as np

NAMES = ("gpt2_f32", "gpt2_bf16")
FRAMES, STEPS_PER_FRAME = 6, 2


def run(name: str, out: Path, seed: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text()
    tokens = torch.tensor(AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    for one in NAMES:
        (out / one).mkdir(parents=True, exist_ok=True)
    for frame in range(FRAMES):
        for _ in range(STEPS_PER_FRAME):
            batch = tokens[torch.randint(len(tokens) - 64, (2, 1)) + torch.arange(64)]
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = {key: value.detach() for key, value in model.named_parameters()}
        # As mixed-precision training saves it: float32 master weights, rounded.
        short = {key: value.bfloat16().view(torch.int16) for key, value in weights.items()}
        for one, values in zip(NAMES, (weights, short), strict=True):
            np.savez(out / one / f"{frame:04d}.npz", **{k: v.numpy() for k, v in values.items()})
    for one in NAMES:
        (out / one / "done").touch()


def typed(name: str, frames: list[dict[str, np.ndarray]]) -> list[dict[str, np.ndarray]]:
    """.npz has no bfloat16, so the cache holds its bits."""
    if name != "gpt2_bf16":
        return frames
    return [{key: bits.view(ml_dtypes.bfloat16) for key, bits in one.items()} for one in frames]
